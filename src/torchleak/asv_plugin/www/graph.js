// A benchmark's graph: it opens on what was measured, has units, and can be read without a mouse.
"use strict";

(function () {
  let benchmark, plot;
  let cursor = { series: 0, point: -1 };

  function parametersOf({ index }) {
    const chosen = $.asv.param_selection_from_flat_idx(benchmark.params, index).slice(1);
    return Object.fromEntries(benchmark.param_names.map((name, n) => {
      return [`p-${name}`, benchmark.params[n][chosen[n][0]]];
    }));
  }

  /** What the address leaves open: the device of the most telling line, and its variants. */
  function defaults(params) {
    const fitting = (benchmark.lines ?? [])
      .map((line) => ({ machine: line.machine, ...parametersOf(line) }))
      .filter((line) => Object.keys(line).every((key) => params[key]?.includes(line[key]) ?? true));
    const device = fitting[0]?.["p-device"];
    const shown = fitting.filter((line) => params["p-device"] || line["p-device"] === device);
    const open = Object.keys(shown[0] ?? {}).filter((key) => key !== "machine" && !params[key]);
    return Object.fromEntries(open.map((key) => [key, [...new Set(shown.map((line) => line[key]))]]));
  }

  function say(message) {
    $("#graph-message").text(message).prop("hidden", !message);
  }

  torchleak.aroundPage("graphdisplay", (show, params) => {
    const { benchmarks } = $.asv.main_json;
    if (!Object.hasOwn(benchmarks, params.benchmark)) {
      $("#title").text(params.benchmark);
      return say("No results are published under this name. The grid has all that are.");
    }
    benchmark = benchmarks[params.benchmark];
    const added = defaults(params);
    if (!$.isEmptyObject(added)) torchleak.complete(params, added);
    // asv finds no range in `v2.8.0-v2.9.0`, since a commit's hash has no dots.
    params.commits &&= params.commits.flatMap((range) => range.split("-"));
    $("#graph-legend, #graph-values, #graph-reading").empty();
    show(params);
    $("#title").text(benchmark.pretty_name ?? benchmark.name);
    $("#graph-about").text(benchmark.scenario ? `${benchmark.code.split("\n")[0]} ` : "")
      .append(torchleak.linkToScenario(benchmark, "About this scenario"));
  });

  function releaseAt(x, axis) {
    if (axis.options.mode !== "time") return $.asv.get_commit_hash(x);
    const dates = Object.entries($.asv.main_json.revision_to_date);
    return dates.filter(([, date]) => date === x).map(([at]) => $.asv.get_commit_hash(at)).join(", ");
  }

  function reading(point) {
    const amount = (value) => torchleak.amount(value, benchmark.unit);
    const interval = point.interval ? ` (${point.interval.map(amount).join(" to ")})` : "";
    return amount(point[1]) + interval;
  }

  const hasValue = (point) => Number.isFinite(point[1]);
  const isByRelease = () => $("#overview").children().length > 0;
  const placeOf = (series, [x]) => (isByRelease() ? releaseAt(x, series.xaxis) : $("<p>").html(`${x}`).text());

  function writeValues() {
    const all = plot.getData();
    const rows = new Map();
    all.forEach((series, column) => series.data.filter(hasValue).forEach((point) => {
      if (!rows.has(point[0])) rows.set(point[0], [placeOf(series, point), ...all.map(() => "")]);
      rows.get(point[0])[column + 1] = reading(point);
    }));
    const row = (cells, tag) => $("<tr>").append(cells.map((text, n) => $(n ? tag : "<th>", { text })));
    const head = [isByRelease() ? "PyTorch release" : $("#graph-x-label").text(), ...all.map((series) => series.label)];
    const body = [...rows].sort(([a], [b]) => b - a).map(([, cells]) => row(cells, "<td>"));
    const hasIntervals = all.some((series) => series.data.some((point) => point.interval));
    $("#graph-values").empty().append(rows.size ? $('<table class="table">').append(
      hasIntervals ? "<caption>In brackets: the interval within which noise moves a figure.</caption>" : "",
      $("<thead>").append(row(head, "<th>")),
      $("<tbody>").append(body),
    ) : "");
  }

  /** Ticks that are round in the unit in which they are written. */
  function roundTicks({ min, max }) {
    const [, size] = torchleak.unitFor(max, benchmark.unit);
    const rough = (max - min) / size / 6;
    const power = 10 ** Math.floor(Math.log10(rough));
    const round = size * power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const step = benchmark.unit === "bytes" ? Math.max(round, 1) : round;
    const first = Math.ceil(min / step);
    return Array.from({ length: Math.floor(max / step) - first + 1 }, (_, n) => (first + n) * step);
  }

  function mendAxes(series, { xaxis, yaxis }) {
    const isRelative = $("#reference").hasClass("active");
    const isOverReleases = ["commits", "commit date"].includes(xaxis.axisLabel);
    const byRelease = xaxis.mode === "time" ? "Date of the PyTorch release" : "PyTorch release";
    const unit = isRelative ? "relative" : benchmark.unit;
    $("#graph-x-label").text(isOverReleases ? byRelease : xaxis.axisLabel);
    $("#graph-y-label").text(benchmark.figure?.includes(unit) ? benchmark.figure : `${benchmark.figure ?? "value"} (${unit})`);
    const mended = {
      xaxis: { ...xaxis, axisLabel: "", ...(xaxis.axisLabel === "commits" && { ticks: [] }) },
      yaxis: { ...yaxis, axisLabel: "", tickColor: "rgba(128, 136, 148, 0.25)" },
    };
    if (!isRelative) mended.yaxis.tickFormatter = (value) => torchleak.amount(value, unit);
    if (yaxis.transform && unit === "bytes") {
      mended.yaxis.ticks = Object.values(torchleak.UNITS.bytes).flatMap((size) => [size, 10 * size, 100 * size]);
    } else if (!yaxis.transform) {
      const inView = ([x]) => !(x < xaxis.min || x > xaxis.max);
      const values = series.flatMap(({ data }) => data.filter(hasValue).filter(inView))
        .flatMap((point) => [point[1], ...(point.interval ?? [])]);
      const least = Math.min(...values, $("#zoom-y-axis").hasClass("active") ? Infinity : 0);
      const most = Math.max(...values, least);
      const margin = (most - least || most || 20) / 20;
      const range = values.length ? { min: least - margin / 2, max: most + margin } : { min: 0, max: 1 };
      Object.assign(mended.yaxis, range, { ticks: roundTicks });
    }
    return mended;
  }

  // asv's label is `commit-last; device-cpu; variant-kept`, and empty where there is no choice.
  function shorten(label) {
    const parts = label.split("; ").map((part) => {
      return part === "commit-last" ? "latest release" : part.replace(/^(commit|device|variant)-/, "");
    });
    return parts.reverse().join(", ") || benchmark.figure || "value";
  }

  torchleak.wrap($, "plot", (stock, place, all, options) => {
    // asv draws a graph that was left again at each new size of the window, and flot then throws.
    if ($(place).is("#graph :hidden") && $(place).data("plot")) return $(place).data("plot");
    if (!$(place).is("#main-graph")) return stock(place, all, options);
    // Colours go by position among all that were asked for, as in the overview below.
    const series = all.map((one, color) => ({ ...one, color, label: shorten(one.label) }))
      .filter(({ data }) => data.some(hasValue));
    const legend = { ...options.legend, container: $("#graph-legend").empty() };
    plot = stock(place, series, { ...options, ...mendAxes(series, options), legend });
    cursor = { series: 0, point: -1 };
    const hasZero = series.some(({ data }) => data.filter(hasValue).some(([, y]) => y <= 0));
    if (!series.length) say("Nothing was measured for this choice. Choose another device, variant or machine.");
    else say(hasZero && options.yaxis.transform ? "The log scale leaves out the points at zero." : "");
    // Relative figures go on a log scale, whose ticks asv would count down to zero for ever.
    $("#reference").toggle(!hasZero);
    setTimeout(writeValues); // once asv has drawn the overview
    return plot;
  });

  function read(series, point) {
    $("#graph-reading").text(`${series.label}, ${placeOf(series, point)}: ${reading(point)}`);
  }

  function onKey(event) {
    const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], Enter: [0, 0] }[event.key];
    const all = plot?.getData() ?? [];
    if (!move || !all.length || event.altKey || event.metaKey) return;
    event.preventDefault();
    const within = (index, list) => Math.max(0, Math.min(index, list.length - 1));
    cursor.series = within(cursor.series + move[0], all);
    const series = all[cursor.series];
    const points = series.data.filter(hasValue);
    cursor.point = within(cursor.point + move[1], points);
    const point = points[cursor.point];
    plot.unhighlight();
    plot.highlight(series, series.data.indexOf(point));
    read(series, point);
    if (event.key === "Enter") $("#main-graph").trigger("plotclick", [null, { datapoint: [...point] }]);
  }

  // Where labels would still touch, x.y.0 releases win over patches.
  torchleak.onChange("#main-graph", (graph) => {
    const labels = [...graph.querySelectorAll(':scope > div[style*="-2ex"]')];
    const isPatch = (label) => !label.textContent.endsWith(".0");
    const taken = [];
    for (const label of labels.sort((a, b) => isPatch(a) - isPatch(b))) {
      const left = parseFloat(label.style.left);
      label.hidden = taken.some((other) => Math.abs(other - left) < 13);
      if (!label.hidden) taken.push(left);
    }
  });

  $(() => {
    $("#nav").after('<p id="graph-message" role="status" hidden>');
    $(window).on("hashchange", () => say(""));
    $("#graph").parent().attr("id", "graph-column").prependTo("#graph-display");
    $("#graph").prepend('<p id="graph-about"></p><div id="graph-legend"></div>');
    $("#main-graph").before('<div id="graph-y-label">').parent().attr("id", "graph-frame")
      .after('<div id="graph-x-label"></div><p id="graph-reading" role="status"></p>');
    $("#graph-display").append('<div id="graph-values" role="region" aria-label="Values">');
    $("#main-graph")
      .attr({ tabindex: 0, role: "application", "aria-label": "Graph. The arrow keys go from point to point." })
      .on("keydown", onKey)
      .on("plothover", (event, at, item) => item && read(item.series, item.series.data[item.dataIndex]));

    for (const element of $("#graphdisplay-navigation").find(".panel-heading, .btn")) {
      if (!element.children.length) element.textContent = torchleak.inReleases(element.textContent);
      element.title &&= torchleak.inReleases(element.title);
    }
    $("#range").attr("aria-label", "The releases in view");
    torchleak.wrap($.asv.ui, "make_value_selector_panel", (stock, nav, heading, values, setUp) => {
      return stock(nav, heading === "commit" ? "release" : heading, values, (n, value, button) => {
        setUp(n, value, button);
        if (heading === "x-axis" && n === 0) button.text("release");
        if (heading === "commit" && value !== null) button.text($.asv.get_commit_hash(value));
        const measured = nav.is("#graphdisplay-navigation-params") ? benchmark.lines?.map(parametersOf) : null;
        if (measured?.[0][`p-${heading}`] && !measured.some((line) => line[`p-${heading}`] === value)) {
          button.append(" <small>not measured</small>");
        }
      });
    });
  });
})();
