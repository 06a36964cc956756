async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme ?? preferred) === "dark" ? "light" : "dark";
}

function pageHeader({ processes }, view, process, chosen, show) {
  const options = processes.map(
    (each, index) => each.view && html("option", { value: index }, processName(each)),
  );
  const chooser = html(
    "select",
    { "aria-label": "Process", onchange: (event) => show(+event.target.value) },
    html("option", { value: -1 }, `All ${count(processes.length)} processes`),
    options,
  );
  chooser.value = chosen;
  const started = new Date(view.started).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const facts = [started, process.host, `${duration(view.seconds)}, ${ENDINGS[view.ending]}`];
  const theme = html("button.theme", { onclick: switchTheme }, "Light / dark");
  const controls = html("div.controls", {}, processes.length > 1 && chooser, theme);
  return html(
    "header",
    {},
    html("div.bar", {}, html("span.brand.grow", {}, "oversub report"), controls),
    html("h1.clamp", {}, process.command),
    html("p.soft", {}, facts.filter(Boolean).join(" · ")),
  );
}

// `chosen` is a process's index, or -1 for the whole job.
function showView(report, chosen) {
  const show = (index) => {
    showView(report, index);
    scrollTo(0, 0);
    document.querySelector("select").focus();
  };
  const process = report.processes[Math.max(chosen, 0)];
  const view = chosen < 0 ? report.job : process.view;
  const isMerged = chosen < 0 && report.processes.length > 1;
  const axis = new TimeAxis(view);
  const sections = [
    pageHeader(report, view, process, chosen, show),
    findingsCard(view),
    gapsCard(report),
    tiles(view, isMerged),
    timelineCard(view, axis),
    activityCard(view, axis),
    holdersCard(view, axis, isMerged),
    leftCard(view, isMerged),
    breakdownCard(view, isMerged),
    messagesCard(view, isMerged),
    isMerged && processesCard(report.processes, show),
    settingsCard(process),
    axis.zoomBar(),
  ];
  document.onkeydown = (event) => {
    if (event.key === "Escape") axis.reset();
  };
  document.title = `oversub report: ${process.command.slice(0, 80)}`;
  document.querySelector("main").replaceChildren(...sections.filter(Boolean));
}

unpack(document.getElementById("content").textContent)
  .then((report) => showView(report, -1))
  .catch((error) => {
    document.querySelector("main").textContent = `This report cannot be shown: ${error}`;
    throw error;
  });
