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
const VERSION_IN_QUERY = /(?:^|[\s=-])v?([12]\.\d+(?:\.\d+)?(?:\.?(?:a|b|rc|dev|post)\d+)*(?:\+[\w.]*\w)?)(?!\.?\w|\s*[kmgt]i?b)/i;
// Most words of a pasted error are the allocator's own advice. Only its kind selects scenarios.
const PASTED_ERROR = /Error\b|Exception\b|tried to allocate/i;
const ERRORS = [
  ["CUDA", /(cuda|hip)\b.{0,20}out of memory|OutOfMemoryError|_STATUS_ALLOC_FAILED/i],
  ["MPS", /mps backend out of memory|invalid buffer size/i],
  ["CPU", /DefaultCPUAllocator|can(no|')t allocate memory|bad_alloc|\bMemoryError/i],
];
const MOST_LINES = 3;

const input = document.querySelector("#search input");
const list = document.getElementById("results");

function plain(text) {
  const words = text.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, " ").trim();
  return SYNONYMS.reduce((said, [pattern, word]) => said.replace(pattern, word), words);
}

// Prose also names the devices on which a scenario is harmless, so there they do not count.
function searchable(field) {
  const text = plain(field.textContent);
  return ` ${field.dataset.weight === "1" ? text.replace(/\b(cuda|mps|cpu)\b/g, "") : text} `;
}

const entries = [...list.children].map((element) => ({
  element,
  fields: [...element.querySelectorAll("[data-weight]")].map((field) => ({
    field,
    weight: Number(field.dataset.weight),
    text: searchable(field),
  })),
}));

// A short word must stand alone: "oom" is not in "room".
function pattern(phrase) {
  const stem = phrase.replace(/(?<=\w{4})(ing|ed|s)$/, "");
  return stem.length < 4 ? ` ${stem} ` : stem.length < 6 ? ` ${stem}` : stem;
}

function having(sought) {
  return entries.filter((entry) => has(entry, { sought }));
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

function has({ fields }, { sought }) {
  return fields.some(({ text }) => text.includes(sought));
}

function ranked(terms) {
  const scored = entries.map((entry) => {
    const best = terms.map(({ sought }) =>
      Math.max(0, ...entry.fields.filter(({ text }) => text.includes(sought)).map((f) => f.weight)),
    );
    const rarity = (n) => (best[n] ? Math.log(1 + entries.length / terms[n].count) : 0);
    const score = best.reduce((sum, weight, n) => sum + (2 + weight) * rarity(n), 0);
    return { ...entry, score, isWhole: best.every(Boolean) };
  });
  return scored.sort((one, other) => other.score - one.score);
}

function matching(terms) {
  const scored = ranked(terms);
  const whole = scored.filter(({ isWhole }) => isWhole);
  if (whole.length) return whole;
  // A word that most scenarios have is no reason to show one.
  const telling = terms.filter(({ count }) => count && count <= entries.length / 2);
  const isNear = (entry) => entry.score >= scored[0].score / 2 && telling.some((term) => has(entry, term));
  return scored.filter(isNear);
}

function showWhy({ fields }, terms) {
  const hits = ({ text }) => terms.filter(({ sought }) => text.includes(sought)).length;
  const lines = fields.filter(({ field }) => field.matches("[data-label]"));
  const shown = lines.filter(hits).sort((a, b) => hits(b) - hits(a) || b.weight - a.weight);
  for (const line of lines) line.field.hidden = !shown.slice(0, MOST_LINES).includes(line);
}

// Shows the entry's faults in `release`, or without one all that were measured. True if it has any.
function showFaults({ element }, release) {
  const lines = [...element.querySelectorAll(".found")];
  for (const line of lines) {
    line.hidden = release ? !line.dataset.releases.split(" ").includes(release) : line.matches(".claimed");
  }
  return lines.some((line) => !line.hidden);
}

function summary({ query, terms, device, release }, matches, found) {
  const scenarios = (count) => `${count} scenario${count === 1 ? "" : "s"}`;
  const what = device ? `running out of ${device} memory` : `“${query}”`;
  const hidden = matches.length - found.length;
  const others = hidden && terms.length ? ` Left out, with no fault known there: ${hidden}.` : "";
  const count = scenarios(found.length) + (release ? ` with a fault in ${release}` : "");
  if (!matches.length) return `No scenario matches ${what}.`;
  if (!terms.length) return release ? `${count}.` : `All ${count}.`;
  if (device || matches[0].isWhole || !found.length) return `${count} for ${what}.${others}`;
  const missing = terms.filter((term) => !term.count).map((term) => term.word);
  const none = missing.length ? ` None mentions ${missing.slice(0, 5).join(", ")}.` : "";
  return `No scenario has every word of ${what}.${none}${others} The nearest:`;
}

function search() {
  const query = input.value.trim();
  const asked = query.match(VERSION_IN_QUERY)?.[1].toLowerCase();
  const [release, note] = asked ? resolve(asked, list.dataset.releases.split(" ").filter(Boolean)) : [];
  const terms = termsOf(query.replace(VERSION_IN_QUERY, " ").replace(asked ? /\b(py)?torch\b(?!\.)/i : "", ""));
  const device = PASTED_ERROR.test(query) && ERRORS.find(([, words]) => words.test(query))?.[0];
  const needed = device ? termsOf(`${device} OOM`) : [];
  const isOfItsKind = (entry) => needed.every((term) => has(entry, term));
  const isBlank = query && !asked && !terms.length;
  const matches = isBlank ? [] : device ? ranked(terms).filter(isOfItsKind) : matching(terms);
  const found = matches.filter((entry) => showFaults(entry, release) || !release);
  list.replaceChildren(...found.map(({ element }) => element));
  for (const entry of found) showWhy(entry, device ? needed : terms);
  const sought = { query, terms, device, release };
  document.getElementById("summary").textContent = summary(sought, matches, found);
  document.getElementById("nothing").hidden = found.length > 0;

  const link = document.querySelector("#to-release a");
  link.parentElement.hidden = !asked;
  link.previousElementSibling.textContent = note ?? "";
  link.textContent = release ? `All that is known of torch ${release}` : "";
  link.hash = `torch-${asked}`;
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
