// Text and lists on the page. Text from ZooKeeper only ever goes into `textContent` or an attribute's value.

const byId = (id) => document.getElementById(id);
const number = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const clock = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" }).format;
const count = (n, noun) => `${number(n)} ${noun}${number(n) === "1" ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const highest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);

// A server publishes anything less than 1 KiB/s as 0.
function bytesPerSecond(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes) / 10), 4);
  return power < 1 ? "<1 KiB/s" : `${threeDigits(bytes / 1024 ** power)} ${"KMGT"[power - 1]}iB/s`;
}

// Text that has not changed is left alone, so that it can be selected.
function put(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
  return element;
}

// Gives `parent` a child from `template` for each of `items`, reusing those that it has.
function fill(parent, template, items, show) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  while (parent.children.length < items.length) {
    parent.append(byId(template).content.firstElementChild.cloneNode(true));
  }
  [...parent.children].forEach((child, index) => {
    show(items[index], (selector) => child.querySelector(selector), child);
  });
}
