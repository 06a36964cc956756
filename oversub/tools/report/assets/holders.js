// Who held the memory, and who still did at the end.

const MEMORY_NAMES = { gpu: "GPU arrays", pool: "GPU pools", pinned: "Pinned", host: "Host memory" };
const COLORS = ["blue", "teal", "amber", "violet", "rose", "lime", "sky"];

function fullName({ file, line, function: name }) {
  return [file && (line ? `${file}:${line}` : file), name].filter(Boolean).join(" in ") || "unknown";
}

// Figures that come from samples are marked, and their counts rounded.
function heldCells({ bytes, blocks }, isEstimate) {
  if (!isEstimate || !bytes) return [size(bytes), count(blocks)];
  return [`~${size(bytes)}`, blocks ? `~${count(+blocks.toPrecision(2))}` : "small"];
}

function placeCell(line, color, when) {
  const named = line.file && line.function && line.function !== "<module>";
  const summary = html(
    "summary",
    { title: "Show the full path and the callers" },
    html("code.name", {}, line.label),
    line.growth > 0 && html("span.badge.growing", {}, "growing"),
    html("code.soft", {}, line.source || (named && `in ${line.function}`)),
  );
  const stacks = line.stacks
    .filter(({ callers }) => callers.length > 0)
    .map((stack) =>
      html(
        "div",
        {},
        html("span.key", {}, line.stacks.length > 1 && `${size(stack[when].bytes)} `, "called from"),
        stack.callers.map((caller) => html("div.soft.mono", {}, fullName(caller))),
      ),
    );
  const callers = stacks.length > 0 ? stacks : html("div.key", {}, "No callers in the program's own code.");
  const details = html("details", {}, summary, html("div.soft.mono", {}, fullName(line)), callers);
  return html("div.place", {}, swatch(color), details);
}

// Steady lines go at the bottom, where they leave the shape of those above them alone.
function chartedLines(kind) {
  const unrest = ({ over_time: values }) =>
    sum(values.map((value, index) => Math.abs(value - (values[index - 1] ?? 0))));
  return kind.lines
    .filter((line) => line.over_time)
    .map((line, index) => ({
      line,
      color: COLORS[index],
      unrest: unrest(line) / Math.max(...line.over_time, 1),
      start: line.over_time.findIndex(Boolean),
    }))
    .sort((a, b) => Math.round(a.unrest) - Math.round(b.unrest) || a.start - b.start);
}

function colorOf(kind, line) {
  return COLORS[kind.lines.filter((each) => each.over_time).indexOf(line)] ?? "grey";
}

function holdersChart(view, kind, name, axis) {
  const charted = chartedLines(kind);
  const others = kind.over_time.map(
    (whole, step) => whole - sum(charted.map(({ line }) => line.over_time[step])),
  );
  const series = [
    ...charted.map(({ line, color }) => ({ label: line.label.slice(0, 48), color, values: line.over_time })),
    { label: "other lines", color: "grey", values: others },
    { label: "pool cache", color: "pale", values: (name === "gpu" && view.holders.pool?.cached_over_time) || [] },
    { label: "with temporaries", color: "soft", values: name === "gpu" ? view.timeline.gpu_arrays : [], shape: "line" },
  ];
  const marks = [...errorMarks(view, true), { seconds: kind.peak_seconds, color: "ink" }];
  return new Chart(axis, MEMORY_NAMES[name], series, { height: 170, ticks: true, marks }).element;
}

// A row for the lines that are not listed, if they hold anything.
function remainder(kind, listed, when) {
  const left = (figure) => kind[when][figure] - sum(listed.map((line) => line[when][figure]));
  return left("bytes") > 0 ? [{ bytes: left("bytes"), blocks: left("blocks") }] : [];
}

function peakTable(kind) {
  const row = (name, held, color, { allocated, sampled }) => [
    name,
    color && meter(held.bytes / Math.max(kind.shares_of, 1), color),
    ...heldCells(held, sampled || !kind.peak_is_exact),
    ...(allocated ? heldCells(allocated, sampled).reverse() : [null, null]),
  ];
  const rows = kind.lines.map((line) => {
    const color = colorOf(kind, line);
    return row(placeCell(line, color, "at_peak"), line.at_peak, color, line);
  });
  const unlisted = `${count(kind.line_count - kind.lines.length)} more lines`;
  const columns = [
    ["Source line"],
    ["", ".share"],
    ["Held", ".number"],
    ["Blocks", ".number"],
    ["Allocations", ".number.wide.soft"],
    ["Ever allocated", ".number.wide.soft"],
  ];
  const rest = remainder(kind, kind.lines, "at_peak").map((held) => row(unlisted, held, "grey", { sampled: kind.sampled }));
  return table(columns, [...rows, ...rest], { footer: [row("All lines", kind.at_peak, null, kind)] });
}

// Host memory is not the same as RAM, and the page gives both.
function holdersHelp({ totals }, kind, name) {
  const ram = size(totals.host.peak);
  const notes = [
    "Click a line for its callers.",
    (kind.sampled || !kind.peak_is_exact) && "~ marks an estimate from samples.",
    kind.sampled && "Blocks under 4 KiB add to the sizes, but not to the counts.",
    name === "host" &&
      (kind.shares_of > kind.at_peak.bytes
        ? `Bars are shares of the ${ram} that RAM peaked at, which includes memory of no line.`
        : `These sizes include what was in spill files or never touched: RAM peaked at ${ram}.`),
  ];
  return html("p.key.help", {}, notes.filter(Boolean).join(" "));
}

function holdersCard(view, axis, isMerged) {
  const names = Object.keys(view.holders);
  const title = "Holders by source line";
  if (names.length === 0) return card("holders", title, "No allocation was recorded.");
  const body = html("div");
  const remark = html("span");
  const choice = tabs(Object.fromEntries(names.map((name) => [name, MEMORY_NAMES[name]])), (name) => {
    const kind = view.holders[name];
    const whose = isMerged ? "the lines of all processes" : "they";
    const peak = `The table is for ${moment(kind.peak_seconds)}, when ${whose} held most.`;
    remark.textContent = `${peak} ${
      name === "pool" ? "These lines made a pool grow." : "A band that keeps rising may be a leak."
    }`;
    body.replaceChildren(holdersChart(view, kind, name, axis), holdersHelp(view, kind, name), peakTable(kind));
  });
  return card("holders", title, remark, choice, body);
}

function leftCard(view, isMerged) {
  const kinds = Object.entries(view.holders).filter(([, kind]) => !kind.has_arrays);
  if (kinds.length === 0) return null;
  const title = view.ending === "exited" ? "Still live at exit" : "Live when the trace ends";
  const held = kinds.flatMap(([name, kind]) => [
    ...kind.lines
      .filter((line) => line.at_end.bytes)
      .map((line) => ({ ...line.at_end, name, sampled: line.sampled, cell: placeCell(line, colorOf(kind, line), "at_end") })),
    ...remainder(kind, kind.lines, "at_end").map((rest) => ({ ...rest, name, sampled: kind.sampled, cell: "Other lines" })),
  ]);
  const cached = view.holders.pool?.cached_at_end;
  const cache = cached ? ` The pools also kept ${size(cached)} of freed blocks.` : "";
  if (held.length === 0) return card("left", title, `Everything had been freed.${cache}`);
  const rows = held
    .sort((a, b) => b.bytes - a.bytes)
    .map((each) => [each.cell, MEMORY_NAMES[each.name], ...heldCells(each, each.sampled)]);
  const columns = [["Source line"], ["Memory", ".number.wide.soft"], ["Size", ".number"], ["Blocks", ".number"]];
  const whose = isMerged ? ", adding up what each process left at its own end" : "";
  const remark = `${size(sum(held.map(({ bytes }) => bytes)))} was never freed${whose}.${cache}`;
  return card("left", title, remark, null, table(columns, rows));
}
