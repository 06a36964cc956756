// The rest of the page.

const ENDINGS = {
  exited: "exited",
  running: "still running",
  terminated: "ended by the job",
  cut_off: "stopped abruptly",
};
const LEVEL_NAMES = { notice: "notice", alert: "warning", out_of_memory: "out of memory" };

// A flag must not break at its hyphens.
function withFlags(text) {
  return text.split(/(--[a-z-]{2,24})/).map((part, index) => (index % 2 ? html("code.flag", {}, part) : part));
}

function findingsCard({ findings }) {
  const items = findings.map(({ tone, title, text }) =>
    html(
      `div.finding.${tone}`,
      {},
      html("span.sign", { "aria-hidden": true }, tone === "plain" ? "i" : "!"),
      html("h3", {}, title),
      html("p.soft", {}, withFlags(text)),
    ),
  );
  return html("section.card.findings", { id: "findings", "aria-label": "Findings" }, items);
}

function gapsCard({ gaps }) {
  if (gaps.length === 0) return null;
  const items = gaps.map((gap) => html("p.gap", {}, gap));
  return html("section.card.gaps", { id: "gaps" }, html("h3", {}, "Missing from this report"), items);
}

function breakdownColumn({ title, used, source, parts, seconds }, whose) {
  const largest = parts.filter(({ basis }) => basis !== "remainder").sort((a, b) => b.size - a.size);
  const colorOfPart = (part) =>
    part.basis === "remainder" ? "pale" : (COLORS[largest.indexOf(part)] ?? "grey");
  const slices = parts
    .filter((part) => part.size > 0)
    .map((part) => html("div", { style: `flex: ${part.size} 0 0`, title: part.label, color: colorOfPart(part) }));
  const rows = parts.map((part) => [
    [swatch(colorOfPart(part)), part.label, part.detail && html("div.soft.detail", {}, part.detail)],
    ![part.label, "measured"].includes(part.basis) && html("span.badge", {}, part.basis),
    size(part.size),
  ]);
  const footer = [[source ? `Total, by ${source}` : "Total", null, size(used)]];
  return html(
    "div",
    {},
    html("div.bar", {}, html("h3", {}, title), html("span.key", {}, `at ${moment(seconds)}${whose}`)),
    html("div.meter.stack", {}, slices),
    table([[""], ["", ".number"], ["", ".number"]], rows, { footer, visible: 20 }),
  );
}

function breakdownCard({ breakdowns }, isMerged) {
  if (breakdowns.length === 0) return null;
  const body = html("div.columns");
  const choice = tabs({ near_peak: "Fullest", last: "Last" }, (when) => {
    const whose = (each) => (isMerged ? `, seen from process ${each.pid}` : "");
    body.replaceChildren(...breakdowns.map((each) => breakdownColumn(each[when], whose(each[when]))));
  });
  return card("breakdown", "Breakdown", "Read about once a second, so it can miss the peak. Figures are measured unless marked.", choice, body);
}

function messagesCard({ messages, message_count: total }, isMerged) {
  if (messages.length === 0) return null;
  const rows = messages.map(({ seconds, pid, level, text, place, times }) => {
    const notes = [isMerged && `process ${pid}`, place?.label, times > 1 && `${count(times)} times`];
    const heading = html("span.key", {}, " ", notes.filter(Boolean).join(" · "));
    return [
      moment(seconds),
      [html(`span.badge.${level}`, {}, LEVEL_NAMES[level]), heading, html("div.message", {}, text)],
    ];
  });
  const remark = total > messages.length && `The first and last of ${count(total)}; --json has all.`;
  return card("messages", "Errors and notices", remark, null, table([["", ".number.soft"], [""]], rows));
}

function processName({ pid, rank }) {
  return rank === null ? `Process ${pid}` : `Rank ${rank} (${pid})`;
}

function processesCard(processes, show) {
  const rows = processes.map((process, index) => [
    [
      process.view ? html("button", { onclick: () => show(index) }, processName(process)) : processName(process),
      process.ending !== "exited" &&
        html("div.ending", {}, html(`span.badge.${process.ending}`, {}, ENDINGS[process.ending])),
    ],
    html("code.clamp", {}, process.command),
    duration(process.seconds),
    size(process.gpu_peak),
    size(process.host_peak),
    size(process.spill_peak),
    duration(process.stalled_seconds),
  ]);
  const columns = [
    ["", ".number"],
    ["Command", ".wide"],
    ["Ran", ".number"],
    ["GPU", ".number"],
    ["RAM", ".number"],
    ["Spill", ".number.wide"],
    ["Stalled", ".number.wide"],
  ];
  return card("processes", "Processes", "Each one's own peaks, which need not have come at once.", null, table(columns, rows));
}

function settingsCard({ settings, command, file, events }) {
  const facts = { command, "trace file": file, events: count(events), ...settings };
  const rows = Object.entries(facts).map(([name, value]) =>
    html("div", {}, html("span.soft", {}, `${name} `), html("code", {}, value)),
  );
  const summary = html("summary", {}, html("b", {}, "Settings"));
  return html("details.card", { id: "settings" }, summary, html("div.settings", {}, rows));
}
