// Filters the list in search.html. The query is in the address, so that it can be shared.
"use strict";

const FILLER = new Set(
  "a an and are at be by do does for from how i in is it my not of on or the to when why with".split(" "),
);
const SYNONYMS = [
  [/\bout ?of ?memory(error)?\b/g, "oom"],
  [/\b(gpu|vram)\b/g, "cuda"],
  [/\b(mac|macos|macbook|metal)\b/g, "mps"],
  [/\b(ram|rss)\b/g, "host"],
  [/\b(increas|climb|ris)(e|es|s|ing)?\b/g, "grow"],
  [/\b(segfault|sigsegv|segmentation fault)\b/g, "crash"],
];
const VERSION_IN_QUERY = /(?:^|[\s=-])v?([12]\.\d+(?:\.\d+)?(?:\+\w+)?)(?![\w.]|\s*[kmgt]i?b)/i;
const MOST_LINES = 3;

const input = document.querySelector("#search input");
const list = document.getElementById("results");

function plain(text) {
  const words = text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, " ").trim();
  return SYNONYMS.reduce((said, [pattern, word]) => said.replace(pattern, word), words);
}

const entries = [...list.children].map((element) => ({
  element,
  fields: [...element.querySelectorAll("[data-weight]")].map((field) => ({
    field,
    weight: Number(field.dataset.weight),
    text: ` ${plain(field.textContent)} `,
  })),
}));

// A short word must stand alone: "oom" is not in "room".
function pattern(phrase) {
  const stem = phrase.replace(/(?<=\w{4})(ing|ed|s)$/, "");
  return stem.length < 4 ? ` ${stem} ` : stem.length < 6 ? ` ${stem}` : stem;
}

function having(sought) {
  return entries.filter(({ fields }) => fields.some(({ text }) => text.includes(sought)));
}

// A dotted name is one term. If nothing has all of it, as with loss.backward(), its end is tried.
function termsOf(query) {
  const joined = query.replace(/out of memory/gi, "OOM").replace(/segmentation fault/gi, "segfault");
  const words = new Set(joined.match(/[\p{L}\p{N}_.]+/gu));
  return [...words]
    .filter((word) => /\p{L}/u.test(word) && !FILLER.has(plain(word)))
    .map((word) => {
      const forms = [word, word.split(".").findLast(Boolean)].map((form) => pattern(plain(form)));
      const sought = forms.find((form) => having(form).length) ?? forms[0];
      return { word, sought, count: having(sought).length };
    });
}

function rank(terms) {
  const scored = entries.map((entry) => {
    const best = terms.map(({ sought }) =>
      Math.max(0, ...entry.fields.filter(({ text }) => text.includes(sought)).map((f) => f.weight)),
    );
    const rarity = (n) => (best[n] ? Math.log(1 + entries.length / terms[n].count) : 0);
    const score = best.reduce((sum, weight, n) => sum + (2 + weight) * rarity(n), 0);
    return { ...entry, score, isWhole: best.every(Boolean) };
  });
  scored.sort((one, other) => other.score - one.score);
  const whole = scored.filter(({ isWhole }) => isWhole);
  if (whole.length) return whole;
  // A word that most scenarios have is no reason to show one.
  const telling = terms.filter(({ count }) => count && count <= entries.length / 2);
  const isNear = ({ fields, score }) =>
    score >= scored[0].score / 2 &&
    telling.some(({ sought }) => fields.some(({ text }) => text.includes(sought)));
  return scored.filter(isNear);
}

function showWhy({ fields }, terms) {
  const hits = ({ text }) => terms.filter(({ sought }) => text.includes(sought)).length;
  const lines = fields.filter(({ field }) => field.matches("[data-label]"));
  const shown = lines.filter(hits).sort((a, b) => hits(b) - hits(a) || b.weight - a.weight);
  for (const line of lines) line.field.hidden = !shown.slice(0, MOST_LINES).includes(line);
}

function summary(query, terms, found) {
  const count = `${found.length} scenario${found.length === 1 ? "" : "s"}`;
  if (!found.length) return `No scenario matches “${query}”.`;
  if (!terms.length) return `All ${count}.`;
  if (found[0].isWhole) return `${count} for “${query}”.`;
  const missing = terms.filter((term) => !term.count).map((term) => term.word);
  const none = missing.length ? ` None mentions ${missing.slice(0, 5).join(", ")}.` : "";
  return `No scenario has every word of “${query}”.${none} The nearest:`;
}

function search() {
  const query = input.value.trim();
  const release = query.match(VERSION_IN_QUERY)?.[1];
  const terms = termsOf(query.replace(VERSION_IN_QUERY, " "));
  const found = query && !release && !terms.length ? [] : rank(terms);
  list.replaceChildren(...found.map(({ element }) => element));
  for (const entry of found) showWhy(entry, terms);
  document.getElementById("summary").textContent = summary(query, terms, found);
  document.getElementById("nothing").hidden = found.length > 0;

  const link = document.querySelector("#to-release a");
  link.parentElement.hidden = !release;
  link.textContent = `What is known of torch ${release}`;
  link.hash = `torch-${release}`;
  document.title = `${query ? `${query} · ` : ""}Search · torchleak`;
}

function searchAndRemember(event) {
  event.preventDefault();
  history.replaceState(null, "", `?${new URLSearchParams({ q: input.value })}`);
  search();
}

input.value = new URLSearchParams(location.search).get("q") ?? "";
input.addEventListener("input", searchAndRemember);
input.form.addEventListener("submit", searchAndRemember);
input.focus();
search();
