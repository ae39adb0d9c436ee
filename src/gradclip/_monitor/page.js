// Draws the charts of the report from the numbers that charts.py prepares.
"use strict";

const RUNS = JSON.parse(document.getElementById("data").textContent);
const [CLIPPED, SKIPPED, NONFINITE, SPIKE, ZERO] = [1, 2, 4, 8, 16];
const COLOURS = 8;
const sections = document.querySelectorAll("section.run");
const bar = document.querySelector(".zoom");
const view = { run: 0, side: "Norm", relative: true, range: null, chosen: null };

const style = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const colourOf = (index) => style(`run${index % COLOURS}`);
const narrow = () => innerWidth <= 600;
const whole = new Intl.NumberFormat("en-US").format;
// Plotly reads a subset of HTML in its labels.
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const tail = (text, most) => (text.length > most ? `…${text.slice(1 - most)}` : text);

const wrapped = (name) => name.match(new RegExp(`.{1,${narrow() ? 26 : 70}}(\\.|$)|.{1,${narrow() ? 26 : 70}}`, "gu"))?.map(plain).join("<br>") ?? "";

// A tensor's name in about `most` characters. Its numbers and its last part stay the longest.
function brief(name, most) {
  const parts = (name.length > most ? name.replace(/\.weight$/, "") : name).split(".");
  const joined = () => parts.join(".").replace(/\.?…(\.…)*\.?/g, "…");
  for (let i = 0; i < parts.length - 1 && joined().length > most; i++) {
    if (!/\d/.test(parts[i])) parts[i] = "…";
  }
  const text = joined();
  return text.length > most ? `${text.slice(0, most >> 1)}${tail(text, most >> 1)}` : text;
}

function number(x, digits = 3) {
  const rounded = Number(x.toPrecision(digits));
  const size = Math.abs(rounded);
  if (size !== 0 && (size >= 1e6 || size < 1e-4)) return rounded.toExponential().replace("+", "");
  return size >= 1000 ? whole(rounded) : String(rounded);
}

// Round values between two powers of ten, to label a log scale.
function logTicks(low, high, most) {
  const span = high - low;
  const leads = span < 0.8 ? [1, 1.5, 2, 3, 4, 5, 7] : span * 3 < most ? [1, 2, 5] : [1];
  const stride = Math.max(1, Math.ceil(span / most));
  const values = [];
  for (let power = Math.floor(low / stride) * stride; power <= high; power += stride) {
    values.push(...leads.map((lead) => Number(`${lead}e${power}`)));
  }
  const within = (x) => Math.log10(x) >= low && Math.log10(x) <= high;
  if (values.filter(within).length >= 3 || span > 1) return values.filter(within);
  return evenTicks(10 ** low, 10 ** high, most); // a narrow range holds too few of those
}

function evenTicks(low, high, most) {
  const rough = (high - low) / most;
  const gap = [1, 2, 5, 10].map((x) => x * 10 ** Math.floor(Math.log10(rough))).find((x) => x >= rough);
  return Array.from({ length: most + 1 }, (_, i) => (Math.ceil(low / gap) + i) * gap).filter((x) => x <= high);
}

function axis(more) {
  return { gridcolor: style("grid"), linecolor: style("line"), zeroline: false, ...more };
}

function logAxis(low, high, most, more) {
  const ticks = logTicks(low, high, most);
  return axis({ type: "log", range: [low, high], tickvals: ticks, ticktext: ticks.map((x) => number(x)), fixedrange: true, ...more });
}

// The first and the last step of these runs, with a margin.
function extent(runs) {
  const all = runs.flatMap((run) => [run, run.loss, run.lr]).filter(Boolean);
  const first = Math.min(...all.map((x) => x.steps[0]));
  const last = Math.max(...all.map((x) => x.steps.at(-1)));
  const margin = Math.max((last - first) * 0.008, 0.5);
  return [first - margin, last + margin];
}

const reaches = (run) => view.range[0] <= run.steps.at(-1) && view.range[1] >= run.steps[0];

// The steps in view. A run that lies outside the zoom is shown whole.
const rangeOf = (runs) => (view.range && runs.some(reaches) ? [...view.range] : extent(runs));

function stepAxis(range) {
  const span = range[1] - range[0];
  return axis({
    range, showgrid: false, showline: true, ticks: "outside", tickcolor: style("line"), tickangle: 0,
    tickformat: span > 50000 ? "~s" : ",d", nticks: narrow() ? 5 : 10, dtick: span < 10 ? 1 : undefined,
    title: { text: "step", standoff: 6, font: { size: 12 } },
  });
}

function draw(chart, traces, layout) {
  const fresh = !chart.data;
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: style("soft") };
  Plotly.react(chart, traces, {
    font, paper_bgcolor: style("card"), plot_bgcolor: style("card"), hovermode: "closest",
    margin: { l: 54, r: 8, t: 30, b: 44 }, width: chart.clientWidth, height: chart.clientHeight,
    hoverlabel: { bgcolor: style("card"), bordercolor: style("before"), align: "left", font: { ...font, color: style("text") } },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal", bgcolor: "rgba(0,0,0,0)" },
    uirevision: `${view.range}`, ...layout,
  }, { displayModeBar: false, doubleClick: false, showTips: false, showAxisDragHandles: false, typesetMath: false });
  if (!fresh) return;
  chart.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change) zoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
  });
  chart.on("plotly_doubleclick", () => zoom(null));
  chart.on("plotly_click", ({ points }) => (view.chosen = chart.matches(".histogram") ? null : points[0].x));
}

function zoom(range) {
  view.range = range;
  setTimeout(drawAll); // after Plotly has finished its own redraw
}

// Zoom or pan without a drag, within these runs.
function move(how, runs) {
  const [[from, to], [first, last]] = [rangeOf(runs), extent(runs)];
  const span = Math.max((to - from) * ({ in: 0.25, out: 4 }[how] ?? 1), 4);
  if (how === "reset" || span >= last - first) return zoom(null);
  const aimed = how === "in" && view.chosen !== null && view.chosen >= from && view.chosen <= to;
  const centre = aimed ? view.chosen : (from + to) / 2 + span * ({ earlier: -0.5, later: 0.5 }[how] ?? 0);
  const start = Math.min(Math.max(centre - span / 2, first), last - span);
  zoom([start, start + span]);
}

// The points to draw in view. Each stretch keeps its extremes and its worst step of each kind.
function visible(run, values, [from, to], stretches) {
  const start = Math.max(run.steps.findLastIndex((step) => step < from), 0);
  const beyond = run.steps.findIndex((step) => step > to);
  const end = beyond < 0 ? run.steps.length : beyond + 1;
  const width = Math.ceil((end - start) / stretches);
  const rows = [];
  for (let first = start; first < end; first += width) {
    const best = new Map();
    const offer = (kind, row, score) => {
      if (!best.has(kind) || score > best.get(kind).score) best.set(kind, { row, score });
    };
    for (let row = first; row < Math.min(first + width, end); row++) {
      offer(run.flags[row], row, values[row] ?? -Infinity);
      if (values[row]) offer("low", row, -values[row]);
    }
    rows.push(...[...new Set([...best.values()].map((x) => x.row))].sort((a, b) => a - b));
  }
  return rows;
}

function heading(run, track, row) {
  const flags = track.flags[row];
  const fate = flags & SKIPPED ? ", skipped" : flags & CLIPPED ? ", clipped" : "";
  const lines = [`<b>step ${whole(track.steps[row])}${fate}</b>`];
  if (RUNS.length > 1) lines.unshift(plain(tail(run.name, narrow() ? 26 : 40)));
  return flags & NONFINITE ? [...lines, "NaN or inf"] : lines;
}

function describe(run, row) {
  const lines = heading(run, run, row);
  if (run.norms[row] !== null) lines.push(`norm ${number(run.norms[row])}`);
  if (run.flags[row] & CLIPPED && run.after?.[row] != null) lines.push(`after ${number(run.after[row])}`);
  if (run.blamed?.[row] >= 0) lines.push(`worst: ${wrapped(run.names[run.blamed[row]])}`);
  return lines.join("<br>");
}

// What a chart follows over the steps. A norm of 0 has no place on its log scale.
function normsOf(run, values = run.norms) {
  return { ...run, values, fits: (x) => x > 0, describe: (row) => describe(run, row) };
}

function seriesOf(run, kind) {
  const series = run[kind] ?? { steps: [], values: [], flags: [] };
  const name = { loss: "loss", lr: "learning rate", update: "update ratio" }[kind];
  const value = (row) => (series.values[row] === null ? [] : [`${name} ${number(series.values[row], 5)}`]);
  return { ...series, name, fits: (x) => x !== null, describe: (row) => [...heading(run, series, row), ...value(row)].join("<br>") };
}

function scatter(track, rows, more) {
  return {
    type: "scatter", x: rows.map((row) => track.steps[row]), y: rows.map((row) => track.values[row]),
    hovertext: rows.map(track.describe), hoverinfo: "text", ...more,
  };
}

function line(track, range, name, colour, width, stretches = 900) {
  const rows = visible(track, track.values, range, stretches).filter((row) => track.fits(track.values[row]));
  const mode = rows.length <= 80 ? "lines+markers" : "lines";
  return scatter(track, rows, { name, mode, line: { color: colour, width }, marker: { size: 4 } });
}

function marks(track, range, test, name, marker) {
  const rows = visible(track, track.values, range, 300).filter((row) => test(track.flags[row]) && track.fits(track.values[row]));
  return scatter(track, rows, { name, mode: "markers", marker: rows.length > 100 ? { ...marker, size: marker.size * 0.6 } : marker });
}

// A step whose value has no place on the scale sits on its edge.
function edgeMarks(track, range, flag, name, marker) {
  const rows = visible(track, track.values, range, 250).filter((row) => track.flags[row] & flag);
  const y = rows.map(() => (flag === ZERO ? 0.02 : 0.975));
  return scatter(track, rows, { name, marker, mode: "markers", yaxis: "y2", y, cliponaxis: false });
}

const crosses = (track, range, colour) => edgeMarks(track, range, NONFINITE, "NaN or inf", cross(colour));
const cross = (colour) => ({ symbol: "x-thin", size: 7, line: { color: colour, width: 2 } });

// Norms are on a log scale. Other values are only where they are positive and far apart.
function valueAxis(traces, alwaysLog, most) {
  const values = traces.filter((x) => !x.yaxis).flatMap((x) => x.y);
  const least = values.reduce((a, b) => Math.min(a, b), values[0] ?? 1);
  const largest = values.reduce((a, b) => Math.max(a, b), least);
  if (alwaysLog ?? (least > 0 && largest > 20 * least)) {
    const [low, high] = [Math.log10(least), Math.log10(largest)];
    const margin = Math.max((high - low) * 0.08, 0.08);
    return logAxis(low - margin, high + margin, most);
  }
  const margin = (largest - least) * 0.1 || Math.abs(least) * 0.5 || 1;
  const range = [least - margin, largest + margin];
  const tickvals = evenTicks(...range, most);
  return axis({ type: "linear", range, tickvals, ticktext: tickvals.map((x) => number(x, 5)), fixedrange: true });
}

function drawOverTime(chart, range, traces, { log, legend = false }) {
  const last = !chart.nextElementSibling?.matches("h3"); // only the lowest of a stack names the steps
  draw(chart, traces.filter((trace) => trace.x.length), {
    xaxis: { ...stepAxis(range), ...(last ? {} : { title: {} }) }, showlegend: legend,
    yaxis: valueAxis(traces, log, chart.clientHeight > 250 ? 8 : 6),
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    margin: { l: 60, r: 8, t: legend ? 30 : 8, b: last ? 44 : 26 },
  });
}

function drawNorm(chart, run, colour) {
  const [norms, range, bad] = [normsOf(run), rangeOf([run]), style("bad")];
  const changed = run.after?.some((x, row) => x !== run.norms[row] && run.norms[row] !== null);
  const lines = changed
    ? [line(norms, range, "before", style("before"), 1.1), line(normsOf(run, run.after), range, "after", colour, 1.4)]
    : [line(norms, range, run.after ? "before and after" : "norm", colour, 1.4)];
  if (run.limit) {
    const dashes = { color: style("clipped"), width: 1, dash: "dash" };
    lines.push({ x: range, y: [run.limit, run.limit], name: "limit", mode: "lines", line: dashes, hoverinfo: "skip" });
  }
  drawOverTime(chart, range, [
    ...lines,
    marks(norms, range, (flags) => flags & CLIPPED, "clipped", { color: style("clipped"), size: 6 }),
    marks(norms, range, (flags) => flags === SPIKE, "spike", { color: bad, size: 8, symbol: "circle-open" }),
    marks(norms, range, (flags) => flags & SKIPPED && !(flags & NONFINITE), "skipped", { color: bad, size: 8, symbol: "diamond" }),
    crosses(norms, range, bad),
    edgeMarks(norms, range, ZERO, "zero", { color: style("soft"), size: 8, symbol: "triangle-down" }),
  ], { log: true, legend: true });
}

function drawSeries(chart, run, colour, kind) {
  const [series, range] = [seriesOf(run, kind), rangeOf([run])];
  drawOverTime(chart, range, [
    line(series, range, series.name, colour, 1.3),
    marks(series, range, (flags) => flags & CLIPPED, "clipped", { color: style("clipped"), size: 6 }),
    crosses(series, range, style("bad")),
  ], { log: kind === "lr" ? false : undefined });
}

function drawOverlay(chart) {
  const [range, loss] = [rangeOf(RUNS), view.side === "Loss"];
  const traces = RUNS.flatMap((run, index) => {
    const track = loss ? seriesOf(run, "loss") : normsOf(run, view.side === "After" ? (run.after ?? []) : run.norms);
    return [{ ...line(track, range, plain(run.name), colourOf(index), 1.3, 600), opacity: 0.9 }, crosses(track, range, colourOf(index))];
  });
  drawOverTime(chart, range, traces, { log: loss ? undefined : true });
}

// Cuts the steps in view into stripes, each with the columns that fall on it. Columns narrower than
// a pixel would drop out, so ordinary neighbours join, and a bad step is widened only until it shows.
function stripes(run, [from, to], pixels) {
  const { steps, lone } = run.heat;
  const ordinary = [...steps.keys()].filter((j) => !lone[j]);
  const size = Math.max(Math.ceil((ordinary.filter((j) => steps[j] >= from && steps[j] <= to).length * 5) / pixels), 1);
  const half = Math.max(((to - from) * 2) / pixels, 0.5);
  const ends = [run.steps[0] - half, run.steps.at(-1) + half];
  const border = (i) => (i === 0 ? ends[0] : i >= ordinary.length ? ends[1] : (steps[ordinary[i - 1]] + steps[ordinary[i]]) / 2);
  const groups = [];
  for (let i = 0; i < ordinary.length; i += size) groups.push({ end: border(i + size), columns: ordinary.slice(i, i + size) });
  const bad = [...steps.keys()].filter((j) => lone[j]);
  const [start, end] = [Math.max(from, ends[0]), Math.min(to, ends[1])];
  const cuts = [...groups.map((x) => x.end), ...bad.flatMap((j) => [steps[j] - half, steps[j] + half])];
  const edges = [start, ...new Set(cuts.filter((x) => x > start && x < end).sort((a, b) => a - b)), end];
  const middles = edges.slice(1).map((edge, k) => (edge + edges[k]) / 2);
  return {
    edges,
    under: middles.map((x) => groups.find((group) => group.end >= x)?.columns ?? []),
    over: middles.map((x) => bad.filter((j) => Math.abs(steps[j] - x) <= half)),
  };
}

// The rows that have room for a label. The hottest get theirs first, and of equals the last.
function labelled(peaks, room) {
  const gap = Math.ceil(peaks.length / room);
  const shown = [];
  for (const row of [...peaks.keys()].sort((a, b) => peaks[b] - peaks[a] || b - a)) {
    if (shown.every((other) => Math.abs(other - row) >= gap)) shown.push(row);
  }
  return shown.sort((a, b) => a - b);
}

function drawHeat(chart, run) {
  const { steps, lone, sharing, names, medians, whose, norms } = run.heat;
  const range = rangeOf([run]);
  const { edges, under, over } = stripes(run, range, Math.max(chart.clientWidth - 150, 100));
  const times = (i, j) => (norms[i][j] < 0 ? Infinity : norms[i][j] / medians[whose[i][j]]);
  const hottest = (i, columns, score = times) =>
    columns.reduce((best, j) => (norms[i][j] !== null && (best === null || score(i, j) > score(i, best)) ? j : best), null);
  const cells = norms.map((_, i) => under.map((columns, k) => hottest(i, over[k]) ?? hottest(i, columns)));
  const z = cells.map((row, i) => row.map((j) => (norms[i][j] > 0 ? Math.log10(view.relative ? times(i, j) : norms[i][j]) : null)));
  const sorted = Float64Array.from(z.flat().filter((x) => x !== null)).sort();
  const low = view.relative ? -0.4 : (sorted[Math.floor(sorted.length * 0.02)] ?? 0);
  const high = Math.max(view.relative ? Math.min(sorted.at(-1) ?? 0, 2) : (sorted.at(-1) ?? 0), low + 1.4);
  const ticks = logTicks(low, high, 5);
  const titles = names.map(wrapped);
  const text = (i, j) => {
    const x = norms[i][j];
    const value = x < 0 ? "NaN or inf" : `norm ${number(x)}${x > 0 ? `, ${number(times(i, j))}× its median` : ""}`;
    return `<b>${titles[whose[i][j]]}</b><br>${lone[j] ? "step" : "near step"} ${whole(steps[j])}<br>${value}`;
  };
  const broken = cells.flatMap((row, i) => [...new Set(row)].filter((j) => norms[i][j] < 0).map((j) => [steps[j], i]));
  const height = Math.min(Math.max(norms.length * 22, 60), 560);
  // A row is named for its peak. A NaN has spread from the last row that has it, so the others yield to a spike.
  const rank = (i, j) => (norms[i][j] < 0 && i !== broken.at(-1)[1] ? 5 : times(i, j));
  const peaks = cells.map((row, i) => hottest(i, row.filter((j) => j !== null), rank));
  const shown = labelled(peaks.map((j, i) => (j === null ? 0 : rank(i, j))), height / 14);
  const rowName = (i) => `${plain(brief(names[whose[i][peaks[i] ?? 0]], narrow() ? 18 : 40))}${sharing[i] > 1 ? ` +${sharing[i] - 1}` : ""} `;
  const colours = style("heat").split(" ");
  chart.style.height = `${height + 74}px`;
  draw(chart, [{
    type: "heatmap", x: edges, z, zmin: low, zmax: high, ygap: norms.length <= 40 ? 1 : 0,
    colorscale: colours.map((colour, i) => [i / (colours.length - 1), colour]),
    text: cells.map((row, i) => row.map((j) => (j === null ? "no gradient" : text(i, j)))), hoverinfo: "text",
    colorbar: {
      orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom", thickness: 8, outlinewidth: 0,
      xpad: 14,
      lenmode: "pixels", len: narrow() ? 190 : 260, ypad: 10, tickangle: 0,
      tickvals: ticks.map(Math.log10), ticktext: ticks.map((x) => number(x) + (view.relative ? "×" : "")),
    },
  }, {
    type: "scatter", mode: "markers", hoverinfo: "skip", showlegend: false,
    marker: { ...cross(style("bad")), size: norms.length > 40 ? 3 : 6 },
    ...spread(broken, 3000),
  }], {
    xaxis: { ...stepAxis(range), title: {} }, margin: { l: 54, r: 8, t: 44, b: 26 },
    yaxis: axis({
      range: [norms.length - 0.5, -0.5], fixedrange: true, showgrid: false, automargin: true,
      tickvals: shown, ticktext: shown.map(rowName), tickfont: { size: narrow() ? 10 : 11.5 },
    }),
  });
}

// At most about `most` of these points, since each is an element of its own.
function spread(points, most) {
  const every = Math.ceil(points.length / most);
  const kept = points.filter((_, i) => i % every === 0);
  return { x: kept.map((point) => point[0]), y: kept.map((point) => point[1]) };
}

function drawHistogram(chart, run, colour) {
  const { edges, all, clipped, skipped } = run.histogram;
  const x = all.map((_, i) => (edges[i] + edges[i + 1]) / 2);
  const passed = all.map((total, i) => total - (clipped?.[i] ?? 0) - (skipped?.[i] ?? 0));
  const bars = (y, name, color) => ({
    type: "bar", x, y, name, marker: { color }, width: (edges[1] - edges[0]) * 0.88, hoverinfo: "text",
    hovertext: x.map((_, i) => `<b>${number(10 ** edges[i])} to ${number(Math.min(10 ** edges[i + 1], 1e308))}</b><br>${name}: ${whole(y?.[i] ?? 0)}`),
  });
  const traces = [bars(passed, clipped ? "untouched" : "steps", colour), bars(clipped, "clipped", style("clipped")), bars(skipped, "skipped", style("bad"))];
  const ticks = logTicks(edges[0], edges.at(-1), narrow() ? 5 : 7);
  draw(chart, traces.filter((trace) => trace.y?.some((y) => y > 0)), {
    barmode: "stack", dragmode: false, showlegend: clipped !== null,
    xaxis: axis({ tickvals: ticks.map(Math.log10), ticktext: ticks.map((x) => number(x)), showgrid: false, showline: true, ticks: "outside", tickcolor: style("line"), fixedrange: true, title: { text: "norm", standoff: 6, font: { size: 12 } } }),
    yaxis: logAxis(-0.25, Math.max(Math.log10(Math.max(...all)) + 0.1, 0.75), 5),
  });
}

function drawAll() {
  const [run, colour] = [RUNS[view.run], colourOf(view.run)];
  sections.forEach((section, index) => (section.hidden = index !== view.run));
  const overlay = document.querySelector(".overlay");
  if (overlay) drawOverlay(overlay);
  const painters = { norm: drawNorm, loss: drawSeries, lr: drawSeries, update: drawSeries, heat: drawHeat, histogram: drawHistogram };
  for (const [kind, paint] of Object.entries(painters)) {
    const chart = sections[view.run].querySelector(`.${kind}`);
    if (chart) paint(chart, run, colour, kind);
  }
  bar.hidden = !view.range;
  if (!view.range) return;
  const steps = `Steps ${whole(Math.max(Math.ceil(view.range[0]), 0))} to ${whole(Math.floor(view.range[1]))}`;
  bar.firstChild.textContent = reaches(run) ? steps : `${steps} lie outside ${tail(run.name, 30)}, which is shown whole`;
}

function listen(selector, choose) {
  const groups = document.querySelectorAll(selector);
  for (const group of groups) {
    [...group.children].forEach((button, index) => button.addEventListener("click", () => {
      for (const each of groups) [...each.children].forEach((x, i) => x.setAttribute("aria-pressed", i === index));
      choose(index, button.textContent);
      drawAll();
    }));
  }
}

listen(".tabs", (index) => (view.run = index));
listen(".side", (_, side) => (view.side = side));
listen(".scale", (index) => (view.relative = index === 0));
for (const button of document.querySelectorAll("[data-step]")) {
  button.addEventListener("click", () => {
    const { steps } = RUNS[view.run];
    const row = Math.max(steps.findLastIndex((step) => step <= Number(button.dataset.step)), 0);
    zoom([steps[Math.max(row - 25, 0)] - 0.5, steps[Math.min(row + 25, steps.length - 1)] + 0.5]);
    sections[view.run].querySelector(".norm").scrollIntoView({ behavior: "smooth", block: "center" });
  });
}
const runsAround = (element) => (element.closest("section") ? [RUNS[view.run]] : RUNS);
for (const button of document.querySelectorAll("[data-move]")) {
  button.addEventListener("click", () => move(button.dataset.move, runsAround(button)));
}
const KEYS = { "+": "in", "=": "in", "-": "out", ArrowLeft: "earlier", ArrowRight: "later" };
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape" && view.range) zoom(null);
  if (event.key in KEYS && event.target.matches(".chart")) move(KEYS[event.key], runsAround(event.target));
});
// Plotly would take a swipe for a drag. Kept from it, a swipe scrolls, and a tap arrives as a click.
for (const chart of document.querySelectorAll(".chart")) {
  for (const kind of ["touchstart", "touchmove", "touchend"]) {
    chart.addEventListener(kind, (event) => event.stopPropagation(), { capture: true, passive: true });
  }
}
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth) drawAll();
  drawnWidth = innerWidth;
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
