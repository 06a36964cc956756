// Building blocks. Strings always become text nodes: nothing here parses markup.

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "color") node.style.setProperty("--color", `var(--${value})`);
    else if (value !== null) node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter((child) => child));
  return node;
}

// `name` is a tag and its classes, as in "td.number.soft".
function html(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return filled(node, attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const count = (number) => number.toLocaleString("en-US");
const percent = (share) => `${Math.round(100 * share)}%`;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

function unitOf(bytes) {
  return Math.min(Math.floor(Math.log2(Math.max(Math.abs(bytes), 1)) / 10), UNITS.length - 1);
}

function size(bytes) {
  const unit = unitOf(bytes);
  return bytes ? `${(bytes / 1024 ** unit).toFixed(unit < 3 ? 0 : 2)} ${UNITS[unit]}` : "0";
}

function roundSize(bytes) {
  const unit = unitOf(bytes);
  return `${+(bytes / 1024 ** unit).toFixed(2)} ${UNITS[unit]}`;
}

function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// A moment, exact enough to tell it from one that is `step` seconds away.
function moment(seconds, step = 0.01) {
  const digits = Math.max(0, Math.ceil(-Math.log10(step) - 1e-9));
  const rounded = +seconds.toFixed(digits);
  if (rounded < 120 && step < 60) return `${rounded.toFixed(digits)} s`;
  const pad = (value, places) => value.toFixed(places).padStart(places ? places + 3 : 2, "0");
  const minutes = Math.floor(rounded / 60);
  const hours = Math.floor(minutes / 60);
  return `${hours ? `${hours}:${pad(minutes % 60, 0)}` : minutes}:${pad(rounded % 60, digits)}`;
}

function meter(share, color) {
  const style = `width: ${Math.min(100 * share, 100)}%`;
  return html("div.meter", {}, html("div", { style, color }));
}

function swatch(color, shape = "area") {
  return html(`span.swatch.${shape}`, color ? { color } : {});
}

function card(id, title, remark, controls, ...children) {
  const bar = html("div.bar", {}, html("h2", {}, title), html("span.soft.grow", {}, remark), controls);
  return html("section.card", { id }, bar, children);
}

// Buttons of which one is pressed. `choose` is called with its key, and first with the first's.
function tabs(labels, choose) {
  const press = (key) => {
    for (const [other, button] of buttons) button.setAttribute("aria-pressed", other === key);
    choose(key);
  };
  const buttons = Object.entries(labels).map(([key, label]) => [
    key,
    html("button", { onclick: () => press(key) }, label),
  ]);
  press(buttons[0][0]);
  return buttons.length > 1 && html("div.controls", {}, buttons.map(([, button]) => button));
}

// `columns` are [heading, classes]. Rows past the first few wait behind a button.
function table(columns, rows, { footer = [], visible = 10 } = {}) {
  const line = (name, tag, cells) =>
    html(name, {}, cells.map((cell, index) => html(tag + (columns[index][1] ?? ""), {}, cell)));
  const body = rows.map((cells) => line("tr", "td", cells));
  const hidden = body.length > visible + 2 ? body.slice(visible) : [];
  for (const row of hidden) row.hidden = true;
  const reveal = (event) => {
    for (const row of hidden) row.hidden = false;
    event.target.remove();
  };
  const headings = columns.map(([heading]) => heading);
  const grid = html(
    "table",
    {},
    headings.some(Boolean) && html("thead", {}, line("tr", "th", headings)),
    html("tbody", {}, body),
    html("tfoot", {}, footer.map((cells) => line("tr.total", "td", cells))),
  );
  const more = html("button.more", { onclick: reveal }, `Show ${hidden.length} more`);
  return html("div", {}, html("div.scroll", {}, grid), hidden.length > 0 && more);
}
