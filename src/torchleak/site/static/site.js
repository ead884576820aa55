// Choosing a release. Without scripts, the links above the matrix's columns do the same.
"use strict";

const chooser = document.getElementById("chooser");
const RELEASE = /^v?(\d+)\.(\d+)(?:\.(\d+|x|\*))?([.-]?(?:a|b|rc|dev|post)[\w.]*)?(\+.*)?$/;

const order = (one, other) => one.localeCompare(other, "en", { numeric: true });

const isOfficial = (name) => /^\d+\.\d+\.\d+$/.test(name);
const valuesOf = (select) => [...select.options].map((option) => option.value).filter(Boolean);

// The release or build that someone means by what they typed, if it is `here`, and what to tell them.
function resolve(asked, here) {
  if (here.includes(asked)) return [asked, ""];
  const machines = [...document.querySelectorAll(".machines a")];
  const owner = machines.find(({ dataset }) => asked && dataset.builds.split(" ").includes(asked));
  if (owner) return [null, `${asked} was measured on ${owner.dataset.name}: choose that machine above.`];
  const shown = here.filter(isOfficial).sort(order);
  if (!shown.length) return [null, `torch ${asked} was not measured here, nor any official release.`];
  const range = `There are results from ${shown[0]} to ${shown.at(-1)}.`;
  if (asked === "latest") return [shown.at(-1), `Showing ${shown.at(-1)}, the newest release here.`];
  const [, major, minor, patch, preview, build] = asked.match(RELEASE) ?? [];
  if (!major) return [null, `“${asked}” is not a torch release. Write it like 2.5.1. ${range}`];

  const isExact = /^\d/.test(patch);
  const named = [major, minor, ...(isExact ? [patch] : [])].map(Number).join(".");
  const newestOf = (releases) => releases.findLast((release) => `${release}.`.startsWith(`${named}.`));
  const release = newestOf(shown);
  if (!release) {
    const official = newestOf(document.querySelector("main").dataset.official.split(" "));
    const measure = `To measure it: torchleak run --torch ${official}`;
    if (official) return [null, `torch ${official} was not measured here. ${range} ${measure}`];
    const older = shown.findLast((other) => order(other, named) < 0);
    const nearest = [older, shown.find((other) => order(other, named) > 0)].filter(Boolean);
    return [null, `torch ${asked} is not a known release. Nearest here: ${nearest.join(" and ")}.`];
  }
  const notes = [
    !isExact && `Showing ${release}, the newest patch of ${named} here.`,
    preview && `${asked} is not an official release. Showing ${release}, which may differ.`,
    build && !preview && `Showing the default build of ${release}; ${build} may differ.`,
  ];
  return [release, notes.filter(Boolean).join(" ")];
}

function show(release, note = "") {
  const panel = document.getElementById(`torch-${release}`);
  chooser.value = panel ? release : "";
  document.getElementById("taken").textContent = note;
  for (const element of document.querySelectorAll(".chosen")) element.classList.remove("chosen");
  if (!panel) return;
  panel.classList.add("chosen");
  for (const heading of document.querySelectorAll("th[data-release]")) {
    if (heading.dataset.release !== release) continue;
    for (const row of heading.closest("table").rows) {
      row.cells[heading.cellIndex]?.classList.add("chosen");
    }
  }
}

function typedHash() {
  const hash = new URLSearchParams(`h=${location.hash.slice(1).replaceAll("+", "%2B")}`).get("h");
  return hash.trim().toLowerCase();
}

function followAddress() {
  const hash = typedHash();
  const asked = hash.match(/^(?:(?:py)?torch[-= ]*|(?=v?\d))(.*)/)?.[1];
  if (asked === undefined) return hash || show(null);
  show(...resolve(asked, valuesOf(chooser)));
  document.querySelector(".release.chosen")?.focus({ preventScroll: true });
  scrollTo(0, 0);
}

if (chooser) {
  document.body.classList.add("scripted");
  chooser.parentElement.hidden = false;
  chooser.addEventListener("change", () => {
    // Not through location.hash, which would take the focus from someone using the arrow keys.
    history.replaceState(null, "", chooser.value ? `#torch-${chooser.value}` : location.pathname);
    show(chooser.value);
  });
  addEventListener("hashchange", followAddress);
  followAddress();
}

// Another machine's page opens at the same release, comparison or search.
for (const link of document.querySelectorAll(".machines a")) {
  link.addEventListener("click", () => Object.assign(link, { search: location.search, hash: location.hash }));
}

for (const matrix of document.querySelectorAll(".matrix")) {
  const links = [...matrix.querySelectorAll("[data-release] a")];
  matrix.addEventListener("click", ({ target }) => {
    if (target.matches("td[title]")) links[target.cellIndex - 1].click();
  });

  // The releases are one stop for the Tab key, and the arrow keys move among them.
  const stopAt = (stop) => links.forEach((link) => (link.tabIndex = link === stop ? 0 : -1));
  stopAt(links.at(-1));
  matrix.tHead.addEventListener("keydown", (event) => {
    const here = links.indexOf(event.target);
    const moves = { ArrowLeft: here - 1, ArrowRight: here + 1, Home: 0, End: links.length - 1 };
    const next = links[moves[event.key]];
    if (!next || event.altKey || event.metaKey) return;
    event.preventDefault();
    stopAt(next);
    next.focus();
  });

  // Where it does not fit, start at the newest releases: on a phone, without the last columns.
  const frame = matrix.parentElement;
  const isPhone = matchMedia("(max-width: 760px)").matches;
  const end = isPhone ? matrix.querySelector(".size").offsetLeft : matrix.offsetWidth;
  frame.scrollLeft = end - frame.clientWidth;
}
