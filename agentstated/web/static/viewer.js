"use strict";

const POLL_MS = 1500;
const FORMATS = {
  clock: new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" }),
  full: new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" }),
};

function localTimes() {
  for (const time of document.querySelectorAll("time")) {
    time.textContent = FORMATS[time.dataset.style].format(new Date(time.dateTime));
  }
}

async function fetchText(address) {
  const response = await fetch(address);
  if (!response.ok) throw new Error(response.statusText);
  return response.text();
}

// Swaps in a newer rendering of the page, and keeps the reader's place in it.
async function refresh(shown) {
  const text = await fetchText(shown.dataset.refresh || location.href);
  const fresh = new DOMParser().parseFromString(text, "text/html");
  const atEnd = scrollY > 0 && innerHeight + scrollY >= document.documentElement.scrollHeight - 80;
  const anchor = [...shown.querySelectorAll(".step")].find((step) => step.getBoundingClientRect().top >= 0);
  const top = anchor?.getBoundingClientRect().top;
  // The end of a conversation is a sliding window: it must not slide from under someone reading further up.
  if (anchor && !atEnd && scrollY > 0 && !fresh.getElementById(anchor.id)) return;
  for (const open of shown.querySelectorAll("details[open]")) {
    fresh.getElementById(open.id)?.setAttribute("open", "");
  }
  document.title = fresh.title;
  shown.replaceWith(fresh.getElementById("session"));
  localTimes();
  if (atEnd) scrollTo(0, document.documentElement.scrollHeight);
  else if (anchor && scrollY > 0) scrollBy(0, document.getElementById(anchor.id).getBoundingClientRect().top - top);
}

async function watch() {
  const shown = document.querySelector("[data-watch]");
  if (!shown) return;
  if (!document.hidden && !shown.querySelector("input:focus")) {
    try {
      if ((await fetchText(shown.dataset.watch)) !== shown.dataset.pulse) await refresh(shown);
      shown.classList.remove("offline");
    } catch {
      shown.classList.add("offline");
    }
  }
  setTimeout(watch, POLL_MS);
}

document.addEventListener("input", ({ target }) => {
  if (target.type === "range") target.closest(".timeline").querySelector("output").value = target.value;
});
document.addEventListener("change", ({ target }) => {
  if (target.type === "range") target.form.submit();
});

localTimes();
document.getElementById(location.hash.slice(1))?.querySelector("details")?.setAttribute("open", "");
setTimeout(watch, POLL_MS);
