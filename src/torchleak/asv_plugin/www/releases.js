// Adjusts asv's pages to a history of releases, without editing asv's own scripts. This file has
// what all pages share: words, units, the bar at the top, and the means to hook into asv.
"use strict";

const torchleak = {
  /** Replaces owner[name] by around(stock, ...arguments). */
  wrap(owner, name, around) {
    const stock = owner[name];
    owner[name] = Object.assign(function (...values) {
      return around.call(this, stock.bind(this), ...values);
    }, stock);
  },

  /** Runs around(show, params) in place of one of asv's pages. */
  aroundPage(page, around) {
    $(() => torchleak.wrap($.asv, "register_page", (stock, name, show) => {
      stock(name, name === page ? (params) => around(show, params) : show);
    }));
  },

  /** Adds parameters to the address, and no entry to the browser's history. */
  complete(params, added) {
    const info = $.asv.parse_hash_string(location.hash);
    Object.assign(info.params, added);
    history.replaceState(null, "", $.asv.format_hash_string(info));
    Object.assign(params, added);
  },

  /** Mends what asv draws under `selector`, each time that it has drawn. */
  onChange(selector, mend) {
    $(() => {
      const element = document.querySelector(selector);
      const observer = new MutationObserver(() => {
        mend(element);
        observer.takeRecords();
      });
      observer.observe(element, { childList: true, subtree: true });
    });
  },

  UNITS: {
    bytes: { B: 1, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30, TiB: 2 ** 40 },
    seconds: { ns: 1e-9, "µs": 1e-6, ms: 1e-3, s: 1 },
  },

  /** The name and size of the unit to write `value` in. */
  unitFor(value, unit) {
    const units = Object.entries(torchleak.UNITS[unit] ?? { [unit === "unit" ? "" : unit]: 1 });
    const fitting = units.findLast(([, size]) => Math.abs(value) >= size);
    return fitting ?? units.find(([, size]) => !value && size === 1) ?? units[0];
  },

  amount(value, unit) {
    const [name, size] = torchleak.unitFor(value, unit);
    const scaled = value / size;
    const digits = Math.abs(scaled) >= 100 ? Math.round(scaled) : Number(scaled.toPrecision(3));
    return `${digits} ${name}`.trim();
  },

  /** asv's word in its own labels. Names of benchmarks and parameters never come here. */
  inReleases(text) {
    return text.replace(/\bcommit(?=s?\b)/g, "release").replace(/\bCommit(?=s?\b)/g, "Release");
  },

  linkToScenario(benchmark, text) {
    const page = torchleakSite?.[benchmark.scenario];
    return page ? $("<a>", { href: `../${page}`, text }) : null;
  },
};

// asv hands descriptions to tooltips as HTML. They come from scenario files: keep them text.
torchleak.wrap($.fn, "tooltip", (stock, options) => {
  if (options?.html && typeof options.title === "string") {
    options = { ...options, html: false, title: options.title.replace(/<br\s*\/?>/g, "\n") };
  }
  return stock(options);
});

$(() => {
  $.asv.pretty_unit = torchleak.amount;
  if (torchleakSite) {
    $("#nav-li-").before('<li><a href="../index.html">Leak matrix</a></li>');
    $("#nav-li-").before('<li><a href="../search.html">Search</a></li>');
  }
  $("#nav .navbar-text").parent().addClass("credit").appendTo("#nav > ul");
  torchleak.wrap($.asv, "register_page", (stock, name, show) => stock(name, (params) => {
    show(params);
    document.title = `${$("#title").text()} · torchleak`;
  }));
});
