/** The tabs under the sliders. */

import { choice, element } from "./dom";
import { drawLayers, type TreeState } from "./layers";
import type { Position } from "./preview";
import { drawTimeline } from "./timeline";
import type { DetailView } from "./view";

export interface DetailState extends TreeState {
  tab: "layers" | "timeline" | "notes";
}

export function initialState(): DetailState {
  return { tab: "layers", measure: "highest", sort: "size", opened: new Map(), listed: new Set() };
}

export function drawDetail(view: DetailView, position: Position, state: DetailState, redraw: () => void): HTMLElement[] {
  const change = (changes: Partial<DetailState>) => {
    Object.assign(state, changes);
    redraw();
  };
  const tabs = choice({ layers: "Layers", timeline: "Timeline", notes: "Notes" }, state.tab, (tab) => change({ tab }));
  tabs.classList.add("memviz-tabs");
  const toolbar = element("div", "toolbar", tabs);
  if (state.tab === "timeline") return [toolbar, drawTimeline(view)];
  if (state.tab === "notes") {
    return [toolbar, element("ul", "notes", ...view.notes.map((text) => element("li", "note", text)))];
  }
  toolbar.append(
    choice({ highest: "each at its highest", atPeak: "at the peak" }, state.measure, (measure) => change({ measure })),
    choice({ size: "by size", order: "in order" }, state.sort, (sort) => change({ sort })),
  );
  return [toolbar, drawLayers(view, position, state, redraw)];
}
