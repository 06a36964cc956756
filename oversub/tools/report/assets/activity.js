// How busy each GPU and its links were, and what calls waited for.

const RESOURCES = {
  gpu: ["GPU (estimated)", "lime"],
  to_device: ["Bus to GPU", "blue"],
  to_host: ["Bus to RAM", "teal"],
  disk: ["Disk", "amber"],
  remapping: ["Remapping", "violet"],
  pinning: ["Pinning", "sky"],
};
const CAUSES = {
  loading: ["Data coming over the bus", "blue"],
  write_back: ["Write-back to make room", "teal"],
  disk: ["The disk", "amber"],
  remapping: ["Remapping or pinning", "violet"],
  kernels: ["Earlier kernels", "lime"],
  other: ["Cause not recorded", "grey"],
};

// Those that are ever above zero, with each step's share of time.
function shareSeries(names, nanoseconds, stepSeconds) {
  return Object.entries(names)
    .filter(([name]) => nanoseconds[name].some(Boolean))
    .map(([name, [label, color]]) => {
      const values = nanoseconds[name].map((time) => time / 1e9 / stepSeconds);
      return { label, color, values };
    });
}

// Follows the zoom, so that a few steady steps can be read apart from start-up.
function activityTotals(row, axis, groups) {
  const element = html("div.columns");
  const draw = () => {
    const [first, last] = axis.range.map((step) => step * axis.stepSeconds);
    const [start, end] = [Math.max(first, row.start_seconds), Math.min(last, row.end_seconds)];
    const line = ({ label, color, values }) => {
      const seconds = sum(values.slice(...axis.range)) * axis.stepSeconds;
      const share = end > start ? seconds / (end - start) : 0;
      return [[swatch(color), label], meter(share, color), percent(share), duration(seconds)];
    };
    const [from, to] = [start, end].map((time) => moment(time, axis.stepSeconds));
    const when = end > start ? ` from ${from} to ${to}` : "";
    const columns = (title) => [[title + when], ["", ".bar-cell"], ["", ".number"], ["", ".number.soft"]];
    const filledGroups = Object.entries(groups).filter(([, series]) => series.length > 0);
    element.replaceChildren(...filledGroups.map(([title, series]) => table(columns(title), series.map(line))));
  };
  draw();
  axis.watchers.set(element, { draw, follow() {} });
  return element;
}

function activityOf(row, axis) {
  const busy = shareSeries(RESOURCES, row.busy_ns, axis.stepSeconds);
  const stalled = shareSeries(CAUSES, row.stalled_ns, axis.stepSeconds);
  const panels = busy.map((series) => [series.label, [{ ...series, label: "busy" }], 24]);
  if (stalled.length > 0) panels.push(["Waiting for", stalled, 40]);
  const charts = panels.map(([title, series, height], index) => {
    const options = { scale: "share", height, ticks: index === panels.length - 1 };
    return new Chart(axis, title, series, options).element;
  });
  const cut = row.cut_short && html("p.key", {}, `No events were read after ${moment(row.end_seconds)}.`);
  return [activityTotals(row, axis, { Busy: busy, Waiting: stalled }), ...charts, cut].filter(Boolean);
}

function activityCard({ activity }, axis) {
  if (activity.length === 0) return null;
  const body = html("div");
  const labels = activity.map(({ device }) => `GPU ${device}`);
  const choice = tabs(labels, (index) => body.replaceChildren(...activityOf(activity[index], axis)));
  return card("activity", "GPU and links", axis.status(), choice, chartHelp(), body);
}
