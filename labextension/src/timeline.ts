/** Live bytes through the step, stacked by category. */

import { element, percent, svg } from "./dom";
import { formatSize, sum } from "./format";
import { type DetailView, PHASES } from "./view";

const HINT = "Point at the chart to read it. Time counts in allocations and frees.";

export function drawTimeline(view: DetailView): HTMLElement {
  const { live, phases, layers } = view.timeline;
  const peak = Math.max(1, ...live.map(sum));
  const chart = svg("svg", { viewBox: `0 0 ${live.length} 1`, preserveAspectRatio: "none", role: "img" });
  chart.setAttribute("aria-label", `Memory through the step, peaking at ${formatSize(peak)}`);
  // Each area reaches the floor, so the upper ones are drawn first.
  for (let category = view.categories.length - 1; category >= 0; category--) {
    const steps = live.map((bytes, index) => `V${1 - sum(bytes.slice(0, category + 1)) / peak}H${index + 1}`);
    chart.append(svg("path", { d: `M0 1${steps.join("")}V1Z`, fill: view.categories[category].colour }));
  }

  const reading = element("div", "reading", HINT);
  chart.onpointerleave = () => reading.replaceChildren(HINT);
  chart.onpointermove = (event) => {
    const box = chart.getBoundingClientRect();
    const point = Math.floor(((event.clientX - box.left) / box.width) * live.length);
    const index = Math.min(Math.max(point, 0), live.length - 1);
    reading.replaceChildren([formatSize(sum(live[index])), PHASES[phases[index]], layers[index]].join(" · "));
  };
  return element("div", "timeline", element("div", "ceiling", formatSize(peak)), chart, phaseBands(phases), reading);
}

function phaseBands(phases: number[]): HTMLElement {
  const bands = element("div", "phases");
  let start = 0;
  phases.forEach((phase, index) => {
    if (phases[index + 1] === phase) return;
    const length = index + 1 - start;
    const band = element("span", "phase", length > phases.length / 16 ? PHASES[phase] : "");
    band.style.width = percent(length, phases.length);
    bands.append(band);
    start = index + 1;
  });
  return bands;
}
