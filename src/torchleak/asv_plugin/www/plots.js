// Every plot: colours for a light page and a dark one, intervals, and the grid's tiles.
"use strict";

(function () {
  // Each has a contrast of 3 or more with both backgrounds, so no plot needs to be drawn again.
  const COLOURS = ["#2f83c9", "#d9661f", "#1f9a70", "#b862b0", "#a08a00", "#808894", "#e0505f", "#7d74e0"];
  const RULE = "rgba(128, 136, 148, 0.25)";
  const ASVS_RULE = "#ddd";

  // A graph's file has the intervals in a third column. Each point that asv picks gets its own.
  $(() => torchleak.wrap($.asv, "filter_graph_data", (stock, rows, axis, chosen, params) => {
    const intervals = rows.map(([revision, , all]) => [revision, (params.length ? all : all?.[0]) ?? null]);
    const picked = stock(intervals, axis, chosen, params);
    return stock(rows, axis, chosen, params).map(([x, y], n) => {
      return Object.assign([x, y], { interval: picked[n][1] });
    });
  }));

  function drawIntervals(plot, context, series) {
    if (series.bars.show || !series.points.show) return;
    const { left, top } = plot.getPlotOffset();
    context.save();
    context.translate(left, top);
    context.beginPath();
    context.rect(-4, 0, plot.width() + 8, plot.height());
    context.clip();
    context.beginPath();
    for (const point of series.data.filter((point) => point.interval)) {
      const x = series.xaxis.p2c(point[0]);
      const [low, high] = point.interval.map((y) => series.yaxis.p2c(Math.max(y, series.yaxis.min)));
      const half = series.points.radius + 1;
      context.rect(x - half, high, 2 * half, low - high);
    }
    Object.assign(context, { fillStyle: series.color, globalAlpha: 0.35 });
    context.fill();
    context.restore();
  }

  torchleak.wrap($, "plot", (stock, place, data, options) => {
    const markings = (options.grid?.markings ?? []).map((marking) => {
      return marking.color === ASVS_RULE ? { ...marking, color: RULE } : marking;
    });
    const tile = $(place).closest(".benchmark-container");
    return stock(place, data, $.extend(true, {}, options, tile.length ? mendTile(tile, data[0].data) : {}, {
      colors: COLOURS,
      series: { points: { radius: 2, fill: 1, fillColor: null } },
      grid: { markings, color: "#808894", borderColor: RULE, borderWidth: 1 },
      hooks: { drawSeries: [drawIntervals] },
    }));
  });

  const benchmarkOf = (tile) => $.asv.main_json.benchmarks[$(tile).attr("href").slice(1)];

  /** Says which line the tile shows and how high it goes. Returns what its plot needs for that. */
  function mendTile(tile, points) {
    const { params, tags } = $.asv.main_json;
    const benchmark = benchmarkOf(tile);
    const values = points.map(([, value]) => value).filter((value) => value !== null);
    const [least, most] = [Math.min(...values), Math.max(...values)];
    const range = new Set([least, most].map((value) => torchleak.amount(value, benchmark.unit)));
    const [line] = benchmark.lines ?? [];
    const where = line && params.machine.length > 1 ? `, ${line.machine}` : "";
    tile.find(".tile-range").text([...range].join(" to "));
    tile.find(".tile-line").text(line ? line.label + where : "geometric mean of its lines");
    for (const point of points) point.interval = point[2];
    const bottom = Math.min(least, 0);
    const top = Math.max(most, ...points.map((point) => point.interval?.[1] ?? 0)) || 1;
    const margin = (top - bottom) / 10;
    return {
      series: { points: { show: true, radius: 1, lineWidth: 1 } },
      xaxis: { min: -1, max: Math.max(...Object.values(tags)) + 1 },
      yaxis: { min: bottom - margin, max: top + margin },
    };
  }

  torchleak.aroundPage("", (show, params) => {
    show(params);
    for (const group of $(".benchmark-group:not(:has(.tile-line))")) {
      let benchmark;
      for (const tile of $(group).children("a")) {
        benchmark = benchmarkOf(tile);
        $(tile).find(".benchmark-text").text(benchmark.figure).wrapInner("<span>").append('<b class="tile-range">');
        $(tile).append('<div class="tile-line">');
      }
      const link = torchleak.linkToScenario(benchmark, benchmark.scenario);
      if (link) $(group).children("h1").empty().append(link);
    }
    drawUncovered();
  });

  // asv draws a tile only when it is scrolled into view.
  const drawUncovered = () => $(window).trigger("scroll");
  $(window).on("resize", drawUncovered);
})();
