// The peaks of the tiers, and the tiers over time.

function tile(label, figure, remark, share, color) {
  return html(
    "div.card.tile",
    {},
    html("div.soft", {}, label),
    html("div.figure", {}, figure),
    html("div.soft", {}, remark),
    share !== undefined && meter(share, color),
  );
}

function tiles({ totals, seconds }, isMerged) {
  const tier = (label, { peak, limit }, color) =>
    limit
      ? tile(label, size(peak), `of ${size(limit)}`, peak / limit, color)
      : tile(label, size(peak), "no limit set");
  const { moved, stalled_seconds: stalled, gpus } = totals;
  const [read, written] = [moved.from_spill + moved.arrays_read, moved.to_spill + moved.arrays_written];
  const gpuName = (device) => (gpus.length > 1 ? `GPU ${device}` : "GPU");
  return html(
    "section.tiles",
    {},
    gpus.map((gpu) => tier(`${gpuName(gpu.device)} peak`, gpu, "blue")),
    gpus.length === 0 && totals.gpu_arrays.peak > 0 && tier("GPU arrays", totals.gpu_arrays),
    tier("RAM peak", totals.host, "teal"),
    totals.swap.peak > 0 && tile("Swap peak", size(totals.swap.peak), "part of the RAM figure"),
    totals.spill.limit + totals.spill.peak > 0 && tier("Spill peak", totals.spill, "amber"),
    gpus.length > 0 && tile("Copied over the bus", size(moved.to_device + moved.to_host), "in both directions"),
    read + written > 0 && tile("Read from disk", size(read), `written: ${size(written)}`),
    isMerged
      ? tile("Stalled", duration(stalled), "sum of all processes")
      : tile("Stalled", duration(stalled), `in ${duration(seconds)}`, stalled / seconds, "rose"),
  );
}

function errorMarks({ messages, abrupt_ends: ends }, isNamed) {
  const mark = (label) => (seconds) => ({ seconds, color: "error", label: isNamed && label });
  const failures = messages.filter(({ level }) => level === "out_of_memory");
  return [
    ...failures.flatMap((each) => [...new Set([each.seconds, each.last_seconds])]).map(mark("out of memory")),
    ...ends.map(({ seconds }) => seconds).map(mark("stopped abruptly")),
  ];
}

function panelsOf({ timeline }) {
  const { gpus, host, swap, spill, moved, step_seconds: step } = timeline;
  const area = (label, color, values) => ({ label, color, values });
  const limit = (values) => ({ label: "limit", color: "ink", values, shape: "limit" });
  const others = (tier) => area("other processes", "pale", tier.others);
  const rate = (label, color, values) => area(label, color, values.map((bytes) => bytes / step));
  const gpuPanels = gpus.map((gpu) => [
    gpus.length > 1 ? `GPU ${gpu.device}` : "GPU",
    [area("used", "blue", gpu.used), limit(gpu.limit)],
  ]);
  const plus = (values, more) => values.map((value, index) => value + more[index]);
  const share = (label, color, times) => area(label, color, times.map((time) => time / 1e9 / step));
  const forArrays = timeline.arrays_stalled_ns;
  // The two counters are rounded apart.
  const otherwise = timeline.stalled_ns.map((time, index) => time - forArrays[index]).map((time) => (time > 1000 ? time : 0));
  return [
    ...(gpus.length ? gpuPanels : [["GPU", [area("live arrays", "blue", timeline.gpu_arrays)]]]),
    [
      "RAM",
      [
        area("program", "grey", host.program),
        area("GPU data", "teal", host.gpu_data),
        others(host),
        limit(host.limit),
      ],
    ],
    ["Swap", [area("used", "violet", swap.used)], { height: 44 }],
    ["Spill", [area("reserved on disk", "amber", spill.used), others(spill), limit(spill.limit)]],
    [
      "Bus",
      [rate("to GPU", "blue", moved.to_device), rate("to RAM", "teal", moved.to_host)],
      { scale: "rate", height: 52 },
    ],
    [
      "Disk",
      [
        rate("read", "violet", plus(moved.from_spill, moved.arrays_read)),
        rate("written", "amber", plus(moved.to_spill, moved.arrays_written)),
      ],
      { scale: "rate", height: 52 },
    ],
    [
      "Stalls",
      [
        share(forArrays.some(Boolean) ? "waiting for GPU data" : "time spent waiting", "rose", otherwise),
        share("waiting for host arrays", "violet", forArrays),
      ],
      { scale: "share", height: 40 },
    ],
  ];
}

function timelineCard(view, axis) {
  const panels = panelsOf(view);
  const isUsed = ([, series]) => series.some(({ shape, values }) => !shape && values.some(Boolean));
  const used = panels.filter(isUsed);
  const unused = panels.filter((panel) => !isUsed(panel)).map(([title]) => title);
  const charts = used.map(([title, series, options], index) => {
    const shared = { marks: errorMarks(view, index === 0), ticks: index === used.length - 1 };
    return new Chart(axis, title, series, { ...options, ...shared }).element;
  });
  const rest = unused.length > 0 && html("p.key", {}, `Zero all the time: ${unused.join(", ")}.`);
  return card("timeline", "Memory over time", axis.status(), null, chartHelp(), charts, rest);
}
