/** The folding tree of layer bars. */

import { element, stackedBar } from "./dom";
import { formatSize, sum } from "./format";
import { type Position, scaleRow } from "./preview";
import type { DetailView, Measure, Row } from "./view";

export interface TreeState {
  measure: Measure;
  sort: "size" | "order";
  /** The user's own choices by path, which outlast slider moves. */
  opened: Map<string, boolean>;
  /** The parents whose children are all listed, however many. */
  listed: Set<string | null>;
}

const MOST_SIBLINGS = 30;

interface Line {
  row: Row;
  depth: number;
  bytes: number[];
  isOpen: boolean | null;
}

interface Rest {
  parent: string | null;
  depth: number;
  count: number;
}

export function drawLayers(view: DetailView, position: Position, state: TreeState, redraw: () => void): HTMLElement {
  const lines = visibleLines(view, position, state);
  const isMoved =
    position.state !== "exact" || view.rows.some((row) => sum(row.highest) !== row.recorded.highest);
  const ghost = (row: Row) => (isMoved ? row.recorded[state.measure] : 0);
  const scale = Math.max(...lines.map((line) => ("row" in line ? Math.max(sum(line.bytes), ghost(line.row)) : 0)));

  const drawn = lines.map((line) => {
    if (!("row" in line)) return restButton(line, state, redraw);
    const { row, bytes } = line;
    const isExact = position.state === "exact";
    return element(
      "div",
      "row",
      nameCell(line, state, redraw),
      stackedBar(bytes, view.categories, scale, ghost(row)),
      element("span", "size", `${isExact ? "" : "≈ "}${formatSize(sum(bytes))}`),
      element("span", "shape", isExact ? row.shape : ""),
      element("span", "growth", row.growth),
    );
  });
  return element("div", "layers", ...drawn);
}

function visibleLines(view: DetailView, position: Position, state: TreeState): (Line | Rest)[] {
  const children = new Map<string | null, Row[]>();
  for (const row of view.rows) {
    if (!children.has(row.parent)) children.set(row.parent, []);
    children.get(row.parent)?.push(row);
  }
  const rank = (row: Row) => (state.sort === "size" ? -sum(row[state.measure]) : (row.order ?? -1));

  function below(parent: string | null, depth: number): (Line | Rest)[] {
    const rows = [...(children.get(parent) ?? [])].sort((one, other) => rank(one) - rank(other));
    const shown = state.listed.has(parent) ? rows : rows.slice(0, MOST_SIBLINGS);
    const lines = shown.flatMap((row) => {
      const isOpen = children.has(row.path) ? (state.opened.get(row.path) ?? row.opened) : null;
      const line = { row, depth, isOpen, bytes: scaleRow(row, row[state.measure], position.ratios) };
      return [line, ...(isOpen ? below(row.path, depth + 1) : [])];
    });
    return shown.length < rows.length ? [...lines, { parent, depth, count: rows.length - shown.length }] : lines;
  }
  return below(null, 0);
}

function nameCell({ row, depth, isOpen }: Line, state: TreeState, redraw: () => void): HTMLElement {
  const remarks = [
    row.repeats ? `×${row.repeats}` : row.type,
    row.calls > 1 ? `${row.calls} calls` : "",
    row.shares.length ? "tied" : "",
  ];
  const cell = element(
    isOpen === null ? "span" : "button",
    "name",
    element("span", "arrow", isOpen === null ? "" : isOpen ? "▾" : "▸"),
    row.name,
    element("span", "muted", remarks.filter(Boolean).join(" · ")),
  );
  cell.style.paddingLeft = `${depth}em`;
  cell.title = [row.path, row.type, ...row.shares.map((path) => `shares a weight with ${path}`)].join("\n");
  if (isOpen !== null) {
    cell.dataset.key = `row:${row.path}`;
    cell.setAttribute("aria-expanded", String(isOpen));
    cell.onclick = () => {
      state.opened.set(row.path, !isOpen);
      redraw();
    };
  }
  return cell;
}

function restButton({ parent, depth, count }: Rest, state: TreeState, redraw: () => void): HTMLElement {
  const button = element("button", "rest", `show ${count} more`);
  button.style.paddingLeft = `${depth + 1}em`;
  button.onclick = () => {
    state.listed.add(parent);
    redraw();
  };
  return button;
}
