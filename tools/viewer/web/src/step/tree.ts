// A step's entries as the rows of a tree: by phase and scope, and still in the order in which they ran.
import { Flag, type Entries } from "../answers";

export interface Row {
  depth: number;
  label: string;
  /** For a group, its first. */
  entry: number;
  flags: number;
  /** Groups with the same path fold together. An entry has none. */
  path?: string;
  /** How many entries a group has, and the row after its last. */
  size: number;
  end: number;
}

export function textOf(
  entries: Entries,
  column: "kind" | "phase" | "type" | "scope" | "source" | "shape",
  entry: number,
): string {
  return entries.texts[entries[column][entry] ?? -1] ?? "";
}

export function phaseTitle(phase: string): string {
  return phase === "held" ? "parameters and state" : phase;
}

/** A number stays with the level before it, as in blocks.0. */
function levelsOf(scope: string): string[] {
  return scope ? scope.split(/\/|\.(?!\d+(?:[./]|$))/) : [];
}

function ownName(name: string, scope: string): string {
  return scope && name.startsWith(scope) && /^[./]./.test(name.slice(scope.length))
    ? name.slice(scope.length + 1)
    : name;
}

export function buildTree(entries: Entries, wanted: (entry: number) => boolean): Row[] {
  const rows: Row[] = [];
  const open: Row[] = [];
  const levelsByScope = new Map<string, string[]>();
  const closeDownTo = (depth: number): void => {
    for (const group of open.splice(depth).reverse()) {
      // A scope with one entry takes no row of its own.
      const only = group.size === 1 && group.depth > 0 ? rows.splice(-2)[1] : undefined;
      if (only) {
        const whole = only.label === entries.name[only.entry];
        rows.push({
          ...only,
          depth: group.depth,
          label: whole ? only.label : `${group.label} / ${only.label}`,
          end: rows.length + 1,
        });
      }
      group.end = rows.length;
    }
  };
  entries.name.forEach((name, entry) => {
    if (!wanted(entry)) return;
    const scope = textOf(entries, "scope", entry);
    const levels = levelsByScope.get(scope) ?? levelsOf(scope);
    levelsByScope.set(scope, levels);
    const logged = textOf(entries, "kind", entry) === "logged";
    const labels = [logged ? "logged" : phaseTitle(textOf(entries, "phase", entry)), ...levels];
    let shared = 0;
    while (shared < labels.length && open[shared]?.label === labels[shared]) shared++;
    closeDownTo(shared);
    for (const label of labels.slice(shared)) {
      const path = `${open.at(-1)?.path ?? ""}/${label}`;
      const group = { depth: open.length, label, entry, flags: 0, path, size: 0, end: 0 };
      rows.push(group);
      open.push(group);
    }
    const flags = entries.flags[entry] ?? 0;
    for (const group of open) {
      group.size++;
      group.flags |= flags;
    }
    rows.push({ depth: open.length, label: ownName(name, scope), entry, flags, size: 1, end: rows.length + 1 });
  });
  closeDownTo(0);
  return rows;
}

export function unfolded(rows: Row[], folded: ReadonlySet<string>): Row[] {
  if (folded.size === 0) return rows;
  const shown: Row[] = [];
  for (let i = 0, row = rows[0]; row; row = rows[i]) {
    shown.push(row);
    i = row.path !== undefined && folded.has(row.path) ? row.end : i + 1;
  }
  return shown;
}

/** The paths of the groups that hold an entry. */
export function pathsAround(rows: Row[], entry: number): string[] {
  const index = rows.findIndex((row) => row.path === undefined && row.entry === entry);
  return rows.flatMap((row, i) => (row.path !== undefined && i < index && index < row.end ? [row.path] : []));
}

/** Every word must be in the entry's name, type or source line. */
export function matcher(entries: Entries, search: string, phase: string): (entry: number) => boolean {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  return (entry) => {
    if (phase && textOf(entries, "phase", entry) !== phase) return false;
    if (words.length === 0) return true;
    const text = [entries.name[entry], textOf(entries, "type", entry), textOf(entries, "source", entry)]
      .join(" ")
      .toLowerCase();
    return words.every((word) => text.includes(word));
  };
}

/** The entry of NAME or NAME:SLOT. Without a call, the first that is not finite, or else the first. */
export function findEntry(entries: Entries, tensor: string, call: number | undefined): number | undefined {
  for (const name of [tensor, tensor.replace(/:\d+$/, "")]) {
    const calls: number[] = [];
    for (let at = entries.name.indexOf(name); at >= 0; at = entries.name.indexOf(name, at + 1)) calls.push(at);
    if (calls.length === 0) continue;
    return call === undefined
      ? (calls.find((entry) => isAlarming(entries, entry)) ?? calls[0])
      : (calls[call] ?? calls.at(-1));
  }
  return undefined;
}

export function isAlarming(entries: Entries, entry: number): boolean {
  return ((entries.flags[entry] ?? 0) & (Flag.nan | Flag.inf)) !== 0;
}
