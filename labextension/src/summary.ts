/** The answer in a sentence, and the total bar. */

import { element, percent, stackedBar } from "./dom";
import { formatSize, sum } from "./format";
import { type Position, scalePeak } from "./preview";
import { AXES, type SummaryView } from "./view";

/** A budget further than this many peaks away would squash the bar, so its line is left out. */
const FARTHEST_BUDGET = 4;

export function drawSummary(view: SummaryView, position: Position, budget: number): HTMLElement[] {
  const sizes = AXES.flatMap((name, axis) => (position.sizes[axis] === null ? [] : `${name} ${position.sizes[axis]}`));
  const isExact = position.state === "exact";
  const bytes = isExact ? view.atPeak : scalePeak(view, position.ratios);
  const peak = sum(bytes);
  const basis = !isExact ? "approximate" : view.measured ? "measured" : "predicted";
  const context = `${basis === "measured" ? "on" : "for"} ${[view.device, ...sizes].join(", ")}`;
  const headline =
    position.state === "unanswered"
      ? element("div", "headline", element("strong", "peak", "No figure"), ` ${context}`)
      : element(
          "div",
          "headline",
          element("strong", "peak", `Peak ${isExact ? "" : "≈ "}${formatSize(peak)}`),
          isExact ? ` ${view.place}` : "",
        );
  const status = element("div", "status", element("span", "basis", basis), ` ${context} · `, verdict(peak, budget));
  status.dataset.basis = basis;
  const isMoved = !isExact || peak !== view.recordedPeak;
  return [headline, status, totalBar(view, bytes, budget, isMoved), legend(view, bytes)];
}

export function drawRemarks(view: SummaryView, message: string): HTMLElement[] {
  return [
    ...(message ? [element("div", "warning", message)] : []),
    ...view.warnings.map((text) => element("div", "warning", text)),
    ...view.findings.map((text) => element("div", "finding", text)),
  ];
}

function verdict(peak: number, budget: number): HTMLElement {
  return peak <= budget
    ? element("span", "fits", `within budget, ${formatSize(budget - peak)} spare`)
    : element("span", "over", `${formatSize(peak - budget)} over budget`);
}

function totalBar(view: SummaryView, bytes: number[], budget: number, isMoved: boolean): HTMLElement {
  const longest = Math.max(sum(bytes), view.recordedPeak);
  const showsBudget = budget <= FARTHEST_BUDGET * longest;
  const scale = Math.max(longest, showsBudget ? budget : 0);
  const bar = stackedBar(bytes, view.categories, scale, isMoved ? view.recordedPeak : undefined);
  if (showsBudget) {
    const line = element("span", "budget");
    line.style.left = percent(budget, scale);
    line.title = `budget: ${formatSize(budget)}`;
    bar.append(line);
  }
  return element("div", "total", bar);
}

function legend(view: SummaryView, bytes: number[]): HTMLElement {
  const keys = view.categories.map(({ name, colour }, index) => {
    const swatch = element("span", "swatch");
    swatch.style.backgroundColor = colour;
    return element("span", "key", swatch, name, element("span", "muted", formatSize(bytes[index])));
  });
  return element("div", "legend", ...keys.filter((_, index) => view.present[index]));
}
