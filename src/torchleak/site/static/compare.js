// Shows one pair from changes.js, which site/changes.py wrote. Nothing is judged here.
"use strict";

const { before: from, after: to } = document.getElementById("pair").elements;
const commands = document.getElementById("commands");
const USAGE = commands.textContent;
const text = (number) => comparisons.texts[number];

function made(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function changeRow(number, remark, pair) {
  const { name, page, about, shown } = comparisons.rows[number];
  const title = made("small", { className: "below about" }, text(about));
  const heading = made("th", { scope: "row" }, made("a", { href: page }, text(name)), title);
  const cells = pair.map((release) => {
    const cell = made("td", {}, text(shown[comparisons.names.indexOf(release)]));
    cell.dataset.label = release;
    return cell;
  });
  return made("tr", {}, heading, ...cells, made("td", {}, text(remark)));
}

function section([heading, colour, ...changes], pair) {
  const rows = [];
  for (let n = 0; n < changes.length; n += 2) rows.push(changeRow(changes[n], changes[n + 1], pair));
  const columns = ["Scenario", ...pair, ""].map((name) => made("th", { scope: "col" }, name));
  const head = made("thead", {}, made("tr", {}, ...columns));
  const table = made("table", { className: "facts" }, head, made("tbody", {}, ...rows));
  return made("section", {}, made("h2", { className: text(colour) }, text(heading)), table);
}

// A button, since the address holds the pair and cannot name a section.
function shortcut(shown) {
  const heading = shown.querySelector("h2");
  const label = `${heading.textContent.split(/[:,]/)[0]}: ${shown.querySelectorAll("tbody tr").length}`;
  return made("button", { className: heading.className, onclick: () => heading.scrollIntoView() }, label);
}

function showPair(pair, notes = []) {
  const isWhole = Boolean(pair[0] && pair[1]);
  const [before, after] = pair.map((release) => comparisons.names.indexOf(release));
  const [totals, ...sections] = isWhole ? comparisons.pairs[before][after] : [[]];
  [from.value, to.value] = pair;
  document.getElementById("taken").textContent = [...new Set(notes)].filter(Boolean).join(" ");
  const shown = sections.map((each) => section(each, pair));
  document.getElementById("overview").replaceChildren(...shown.map(shortcut));
  document.getElementById("changes").replaceChildren(...shown);
  document.getElementById("totals").replaceChildren(...totals.map((line) => made("p", {}, text(line))));
  Object.assign(document.getElementById("share"), { hash: pair.join(".."), hidden: !isWhole });
  commands.textContent = isWhole ? USAGE.replaceAll("A B", pair.join(" ")) : USAGE;
  document.title = `${isWhole ? pair.join(" to ") : "Compare two releases"} · torchleak`;
}

function choose(pair) {
  if (pair.every(Boolean)) history.replaceState(null, "", `#${pair.join("..")}`);
  showPair(pair);
}

function followPair() {
  const { names } = comparisons;
  const hash = typedHash();
  if (hash === "content" && from.value && commands.textContent !== USAGE) return; // the skip link
  if (!hash || hash === "content") {
    return names[1] ? showPair(names.slice(-2)) : showPair([], ["Fewer than two releases were measured here."]);
  }
  const asked = hash.split(/\.{2,3}/);
  if (asked.length !== 2) {
    return showPair([], [`“${hash}” is not two releases. Write it like 2.8.0..2.9.0.`]);
  }
  const resolved = asked.map((name) => resolve(name.trim(), names));
  showPair(resolved.map(([release]) => release), resolved.map(([, note]) => note));
}

from.form.addEventListener("change", () => choose([from.value, to.value]));
from.form.querySelector("button").addEventListener("click", () => choose([to.value, from.value]));
addEventListener("hashchange", followPair);
followPair();
