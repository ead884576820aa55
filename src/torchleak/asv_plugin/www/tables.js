// The list and the Regressions page.
"use strict";

(function () {
  const HEADINGS = { Value: "Latest value" };
  const ABOUT = "Rises beyond noise that are still there in the newest release measured. " +
    "The figures are medians over the releases on each side; a name leads to each release's own, " +
    "with its interval.";

  // Each page sorts its table on opening, and asv puts the order into the address. Back would
  // return to the address without it, where the same happens again.
  for (const [page, sort, dir] of [["regressions", "3", "desc"], ["summarylist", "0", "asc"]]) {
    torchleak.aroundPage(page, (show, params) => {
      torchleak.complete(params, { sort: params.sort ?? [sort], dir: params.dir ?? [dir] });
      show(params);
    });
  }

  function amountIn(text) {
    const [number, name] = String(text).split(" ");
    return Number(number) * ({ ...torchleak.UNITS.bytes, ...torchleak.UNITS.seconds }[name] ?? 1);
  }

  torchleak.wrap($.fn, "stupidtable", (stock, orders) => {
    const string = new Intl.Collator("en", { numeric: true }).compare; // v2.9.0 before v2.10.0
    return stock({ ...orders, string, value: (a, b) => amountIn(a) - amountIn(b) });
  });

  function mendTables(page) {
    for (const table of $(page).find("table:not(.mended)").addClass("mended")) {
      const headings = [...$(table).find("th")].map((cell) => {
        return (cell.textContent = HEADINGS[cell.textContent] ?? torchleak.inReleases(cell.textContent));
      });
      for (const cell of $(table).find("td")) {
        cell.dataset.heading = headings[cell.cellIndex];
        // A leak where there was none has no ratio.
        if (cell.textContent === "Infinityx") cell.textContent = "new";
      }
      for (const value of $(table).find("td.value span")) {
        value.textContent = value.dataset.originalTitle.replace(" ± 0%", "");
      }
      $(table).find("td.value span").tooltip("destroy");
    }
  }

  // A release's day is stored as midnight in UTC, which asv would show as the day before in America.
  $(() => {
    const day = (date) => date.toISOString().slice(0, 10);
    Object.assign($.asv, { format_date_yyyymmdd: day, format_date_yyyymmdd_hhmm: day });
    $("#regressions-body").before($("<p>", { id: "regressions-about", text: ABOUT }));
  });

  torchleak.onChange("#summarylist-body", mendTables);
  torchleak.onChange("#regressions-body", (page) => {
    mendTables(page);
    const isEmpty = $(page).find("table").length && !$(page).find("td").length;
    $(page).toggleClass("empty", Boolean(isEmpty));
  });
})();
