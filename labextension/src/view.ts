/** What the kernel sends. `memviz/views/model.py` builds it. Arrays of bytes have one entry per category. */

export const AXES = ["batch", "seq"] as const;
export const PHASES = ["forward", "backward", "optimizer"] as const;

export interface Category {
  name: string;
  colour: string;
}

export interface View {
  measured: boolean;
  device: string;
  /** One for each of `AXES`. */
  sizes: (number | null)[];
  categories: Category[];
}

export interface Term {
  category: number;
  size: number;
  powers: number[];
}

export interface SummaryView extends View {
  place: string;
  atPeak: number[];
  /** Whether each category holds anything at any time. */
  present: boolean[];
  recordedPeak: number;
  /** The moments that could be the peak at another size. */
  candidates: Term[][];
  warnings: string[];
  findings: string[];
}

export type Measure = "highest" | "atPeak";

export interface Row {
  path: string;
  name: string;
  parent: string | null;
  type: string;
  calls: number;
  repeats: number;
  order: number | null;
  shape: string;
  shares: string[];
  opened: boolean;
  growth: string;
  /** By axis, then by category. */
  powers: number[][];
  highest: number[];
  atPeak: number[];
  recorded: Record<Measure, number>;
}

export interface Timeline {
  live: number[][];
  phases: number[];
  layers: string[];
}

export interface DetailView extends View {
  rows: Row[];
  timeline: Timeline;
  notes: string[];
}

export interface Message {
  text: string;
  /** The sliders' sizes, if the kernel has no answer for them. */
  unanswered: number[] | null;
}
