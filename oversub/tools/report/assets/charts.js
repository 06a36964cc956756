// Charts over time. Those of one view share a time axis, and so its zoom and its cursor.

const TIME_STEPS = [
  0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200,
  14400, 43200, 86400, 604800, 2419200,
];
const FEWEST_STEPS = 8;

class TimeAxis {
  constructor(view) {
    this.stepSeconds = view.timeline.step_seconds;
    this.steps = view.timeline.stalled_ns.length;
    this.range = [0, this.steps];
    this.cursor = null; // A step.
    this.dragFrom = null;
    this.watchers = new Map(); // By the element that each keeps up to date.
  }

  get zoomed() {
    return this.range[1] - this.range[0] < this.steps;
  }

  zoom(first, last) {
    const span = Math.min(Math.max(Math.round(last - first), FEWEST_STEPS), this.steps);
    const start = Math.min(Math.max(Math.round((first + last - span) / 2), 0), this.steps - span);
    this.range = [start, start + span];
    if (this.cursor < start || this.cursor >= start + span) this.cursor = null;
    this.tell("draw");
  }

  reset() {
    this.zoom(0, this.steps);
  }

  point(step) {
    this.cursor = step === null ? null : Math.min(Math.max(step, this.range[0]), this.range[1] - 1);
    this.tell("follow");
  }

  tell(method) {
    for (const [element, watcher] of this.watchers) {
      if (element.isConnected) watcher[method]();
      else this.watchers.delete(element);
    }
  }

  press(event) {
    const [first, last] = this.range;
    const span = last - first;
    const at = this.cursor ?? Math.floor((first + last) / 2);
    const stride = Math.ceil(span / 100);
    const action = {
      ArrowLeft: () => this.point(at - stride),
      ArrowRight: () => this.point(at + stride),
      "+": () => this.zoom(at - span / 4, at + span / 4),
      "-": () => this.zoom(at - span, at + span),
    }[event.key === "=" ? "+" : event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  // What the legends are showing.
  status() {
    const status = html("span.soft.status");
    const update = () => {
      status.textContent =
        this.cursor === null
          ? "Highest values"
          : `At ${moment((this.cursor + 1) * this.stepSeconds, this.stepSeconds)}`;
    };
    update();
    this.watchers.set(status, { draw: update, follow: update });
    return status;
  }

  // Any chart can zoom them all, so the way back floats over the page.
  zoomBar() {
    const span = html("span");
    const bar = html("div.zoom", {}, span, html("button.reset", { onclick: () => this.reset() }, "Reset zoom"));
    const draw = () => {
      const [from, to] = this.range.map((step) => moment(step * this.stepSeconds, this.stepSeconds));
      span.textContent = `${from} to ${to}`;
      bar.hidden = !this.zoomed;
    };
    draw();
    this.watchers.set(bar, { draw, follow() {} });
    return bar;
  }
}

function chartHelp() {
  const key = (name) => html("kbd", {}, name);
  return html(
    "p.key.help",
    {},
    "Hover to read, drag to zoom. After a click on a chart: ",
    html("span", {}, key("←"), key("→"), " move, "),
    html("span", {}, key("+"), key("−"), " zoom, "),
    html("span", {}, key("Esc"), " resets."),
  );
}

const SCALES = {
  bytes: { value: size, tick: roundSize, top: (most) => roundTop(Math.max(most, 2)) },
  rate: {
    value: (rate) => (rate ? `${size(rate)}/s` : "0"),
    tick: (rate) => `${roundSize(rate)}/s`,
    top: (most) => roundTop(Math.max(most, 2)),
  },
  share: { value: percent, tick: percent, top: (most) => Math.max(Math.ceil(most - 0.05), 1) },
};

function roundTop(most) {
  const power = 2 ** Math.floor(Math.log2(most));
  return power * [1, 1.25, 1.5, 2].find((factor) => power * factor >= most);
}

// A series is { label, color, values, shape }. Areas are stacked; a "line" or a "limit" is not.
class Chart {
  constructor(axis, title, series, { scale = "bytes", height = 76, ticks = false, marks = [] }) {
    Object.assign(this, { axis, height, ticks, marks, scale: SCALES[scale] });
    this.series = series.filter(({ values }) => values.some(Boolean));
    this.readouts = this.series.map(() => html("b"));
    const keys = this.series.map(({ label, color, shape }, index) =>
      html("span.key", {}, swatch(color, shape), label, this.readouts[index]),
    );
    this.picture = svg("svg", {
      class: "chart",
      height: height + (ticks ? 28 : 11),
      role: "img",
      tabindex: 0,
      "aria-label": `${title} over time. Arrows move the cursor, plus and minus zoom, Escape resets.`,
      onkeydown: (event) => axis.press(event),
      ondblclick: () => axis.reset(),
      onpointerdown: (event) => this.grab(event),
      onpointermove: (event) => axis.point(this.stepAt(event)),
      onpointerup: () => this.release(),
      onpointercancel: () => this.release(false),
      onpointerleave: (event) => event.pointerType === "mouse" && axis.point(null),
    });
    const heading = html("div.bar", {}, html("h3", {}, title), keys);
    this.element = html("div.panel", {}, heading, this.picture);
    axis.watchers.set(this.element, this);
    new ResizeObserver(() => this.draw()).observe(this.picture);
  }

  stepAt(event) {
    const [first, last] = this.axis.range;
    const offset = event.clientX - this.picture.getBoundingClientRect().left - this.left;
    return Math.floor(first + (offset / this.width) * (last - first));
  }

  grab(event) {
    if (event.button !== 0) return;
    this.picture.setPointerCapture(event.pointerId);
    this.axis.point(this.stepAt(event));
    this.axis.dragFrom = this.axis.cursor;
  }

  release(zooms = true) {
    const { axis } = this;
    const [from, to] = [axis.dragFrom, axis.cursor];
    axis.dragFrom = null;
    const dragged = from !== null && to !== null && Math.abs(this.x(from) - this.x(to)) > 6;
    if (zooms && dragged) axis.zoom(Math.min(from, to), Math.max(from, to) + 1);
    else axis.point(to);
  }

  x(step) {
    const [first, last] = this.axis.range;
    return +(this.left + ((step - first) / (last - first)) * this.width).toFixed(1);
  }

  y(value) {
    return +(6 + this.height * (1 - value / this.top)).toFixed(1);
  }

  // The corners of a staircase over the steps in view.
  corners(values) {
    const first = this.axis.range[0];
    return values.flatMap((value, index) => [
      ...(value === values[index - 1] ? [] : [`${this.x(first + index)},${this.y(value)}`]),
      ...(value === values[index + 1] ? [] : [`${this.x(first + index + 1)},${this.y(value)}`]),
    ]);
  }

  draw() {
    if (!this.picture.clientWidth) return;
    this.left = 66;
    this.width = this.picture.clientWidth - this.left - 2;
    let floor = Array(this.axis.range[1] - this.axis.range[0]).fill(0);
    const layers = this.series.map(({ values, shape = "area", color }) => {
      const seen = values.slice(...this.axis.range);
      if (shape !== "area") return { shape, color, roof: seen };
      const below = floor;
      floor = below.map((base, index) => base + seen[index]);
      return { shape, color, below, roof: floor };
    });
    const highest = (chosen) => Math.max(0, ...chosen.map(({ roof }) => Math.max(...roof)));
    const used = highest(layers.filter(({ shape }) => shape !== "limit"));
    // A limit that is far off would flatten the curve, so it shows only in the legend.
    const drawn = layers.filter((layer) => layer.shape !== "limit" || highest([layer]) <= 4 * used);
    this.top = this.scale.top(highest(drawn));

    const shapes = drawn.map(({ shape, color, below, roof }) => {
      const outline = [...this.corners(roof), ...(below ? this.corners(below).reverse() : [])];
      // A limit of zero is one that has not been set, so the pen lifts there.
      const lifts = (corner) => shape === "limit" && (corner ?? "").endsWith(`,${this.y(0)}`);
      const strokes = outline.map(
        (corner, index) => (index === 0 || lifts(corner) || lifts(outline[index - 1]) ? "M" : "L") + corner,
      );
      return svg("path", { class: shape, color, d: strokes.join("") });
    });
    this.overlay = svg("g");
    this.picture.replaceChildren(...this.rules(), ...shapes, ...this.markers(), this.overlay);
    this.follow();
  }

  rules() {
    const parts = [0, 0.5, 1].flatMap((share) => {
      const y = this.y(share * this.top);
      const label = share ? this.scale.tick(share * this.top) : "0";
      const labelled = share !== 0.5 || this.height >= 60;
      return [
        svg("line", { class: "grid", x1: this.left, x2: this.left + this.width, y1: y, y2: y }),
        svg("text", { x: this.left - 7, y: y + 3, "text-anchor": "end" }, labelled && label),
      ];
    });
    const { range, stepSeconds } = this.axis;
    const [start, end] = range.map((step) => step * stepSeconds);
    const wanted = (end - start) / Math.max(this.width / 95, 2.5);
    const gap = TIME_STEPS.find((step) => step >= wanted) ?? wanted;
    for (let index = Math.ceil(start / gap); index * gap <= end; index++) {
      const x = this.x((index * gap) / stepSeconds);
      parts.push(this.upright(x, { class: "grid" }));
      if (!this.ticks) continue;
      const anchor = x > this.left + this.width - 26 ? "end" : "middle";
      const position = { x, y: this.height + 22, "text-anchor": anchor };
      parts.push(svg("text", position, moment(index * gap, gap)));
    }
    return parts;
  }

  upright(x, attributes) {
    return svg("line", { ...attributes, x1: x, x2: x, y1: this.y(this.top), y2: this.y(0) });
  }

  markers() {
    const { range, stepSeconds } = this.axis;
    const seen = this.marks
      .map((mark) => ({ ...mark, step: Math.min(mark.seconds / stepSeconds, this.axis.steps) }))
      .filter(({ step }) => step >= range[0] && step <= range[1]);
    // Only the last of each kind is named, since many may lie close together.
    const named = new Map(seen.filter(({ label }) => label).map((mark) => [mark.label, mark]));
    const name = ({ step, color, label }, row) => {
      const side = step > (range[0] + range[1]) / 2 ? -1 : 1;
      const place = { x: this.x(step) + 5 * side, y: 18 + 13 * row, "text-anchor": side < 0 ? "end" : "start" };
      return svg("text", { class: "mark-name", color, ...place }, label);
    };
    return [
      ...seen.map(({ step, color }) => this.upright(this.x(step), { class: `mark ${color}`, color })),
      ...[...named.values()].map(name),
    ];
  }

  follow() {
    const { cursor, dragFrom, range } = this.axis;
    this.series.forEach(({ values }, index) => {
      const value = cursor === null ? Math.max(...values.slice(...range)) : values[cursor];
      this.readouts[index].textContent = this.scale.value(value);
    });
    this.overlay?.replaceChildren();
    if (cursor === null || !this.overlay) return;
    this.overlay.append(this.upright(this.x(cursor + 0.5), { class: "cursor" }));
    if (dragFrom === null) return;
    const [x, end] = [Math.min(cursor, dragFrom), Math.max(cursor, dragFrom) + 1].map(this.x, this);
    const box = { x, width: end - x, y: this.y(this.top), height: this.height };
    this.overlay.append(svg("rect", { class: "selection", ...box }));
  }
}
