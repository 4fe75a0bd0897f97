// The charts, in SVG.

const PLOT = 110;
const label = (x, y, text, anchor = "start") => svg("text", { x, y, "text-anchor": anchor }, text);
const baseline = (width, y = PLOT, x1 = 0) => svg("line", { class: "axis", x1, x2: width, y1: y, y2: y });

function showThroughput(rates, capacity) {
  const chart = byId("throughput"), width = chart.clientWidth, peak = Math.max(1, ...rates);
  const x = at => width * (1 - (rates.length - 1 - at) / (capacity - 1));
  const points = rates.map((rate, at) => `${x(at)},${PLOT - ((PLOT - 20) * rate) / peak}`);
  chart.replaceChildren(
    baseline(width),
    svg("polygon", { class: "area", points: [`${x(0)},${PLOT}`, ...points, `${width},${PLOT}`].join(" ") }),
    label(0, 10, `now ${count(Math.round(rates.at(-1) ?? 0))}, peak ${count(Math.round(Math.max(0, ...rates)))}`),
    label(0, PLOT + 15, "2 minutes ago"),
    label(width, PLOT + 15, "now", "end"),
  );
}

function showLateness({ edges_s: edges, counts }) {
  const chart = byId("lateness"), width = chart.clientWidth, first = edges.indexOf(0);
  const shown = counts.slice(first, Math.max(counts.findLastIndex(Boolean) + 1, first + 7));
  const total = shown.reduce((a, b) => a + b, 0), peak = Math.max(1, ...shown), slot = width / shown.length;
  const bars = shown.flatMap((own, at) => {
    const height = own && Math.max(1, ((PLOT - 16) * own) / peak), edge = edges[first + at], middle = slot * (at + 0.5);
    const box = { class: "bar", x: slot * (at + 0.12), width: slot * 0.76, y: PLOT - height, height, rx: 2 };
    const share = own ? (own < total / 200 ? "<1%" : `${Math.round((100 * own) / total)}%`) : "";
    const name = edge === undefined ? "more" : edge ? `≤${duration(edge)}` : "none";
    const texts = [label(middle, PLOT - height - 4, share, "middle"), label(middle, PLOT + 15, slot > 30 || at % 2 ? name : "", "middle")];
    return [svg("rect", box, svg("title", {}, `${count(own)} events`)), ...texts];
  });
  chart.replaceChildren(baseline(width), ...bars);
}

/** A lane for each stream, with a stroke where the entity's horizon for that stream is. */
function showTimeline(streams, horizons) {
  const chart = byId("timeline"), width = chart.clientWidth, left = 62, lane = 22;
  const lanes = Object.entries(streams).filter(([name, rows]) => rows.length && name !== "days");
  chart.style.height = `${lanes.length ? lanes.length * lane + 34 : 0}px`;
  if (!lanes.length) return chart.replaceChildren();
  const times = lanes.flatMap(([, rows]) => [rows[0].time, rows.at(-1).time]).map(Date.parse);
  const start = Math.min(...times), end = Math.max(...times, start + 1000), bottom = lanes.length * lane + 30;
  const x = time => left + (width - left) * Math.max(0, Math.min(1, (Date.parse(time) - start) / (end - start)));
  const parts = lanes.flatMap(([name, rows], at) => {
    const y = at * lane + 16, marks = [];
    for (const row of rows) {
      const last = marks.at(-1), from = x(row.time), to = Math.max(x(row.until ?? row.time), from + 2);
      if (!row.until && last?.standing === standing(row) && from < last.to + 3) last.to = to;
      else marks.push({ from, to, standing: standing(row) });
    }
    const boxes = marks.map(({ from, to, standing }) =>
      svg("rect", { class: standing, x: from, width: Math.max(to - from - 1, 1.5), y: y + 3, height: lane - 8, rx: 2 }));
    const horizon = horizons[name] && x(horizons[name]);
    const stroke = { class: "horizon", x1: horizon, x2: horizon, y1: y, y2: y + lane - 2 };
    const anchor = horizon > width - 30 ? "end" : "middle";
    return [
      label(0, y + 14, name), baseline(width, y + lane - 1, left), ...boxes,
      ...(horizon ? [svg("line", stroke, svg("title", {}, `Final before ${moment(horizons[name])}`))] : []),
      ...(horizon && !at ? [label(horizon, 11, "horizon", anchor)] : []),
    ];
  });
  chart.replaceChildren(...parts, label(left, bottom, moment(start)), label(width, bottom, moment(end), "end"));
}
