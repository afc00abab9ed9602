import type { JSX } from "preact";
import { useRef } from "preact/hooks";
import { urlOf } from "./ask";
import { counted } from "./format";
import { useKeys } from "./keys";
import { Choice } from "./parts/bits";
import { go, link, linkBack, linkHere, VIEWS, type View } from "./route";
import { useSession } from "./session";

export const TITLES: Record<View, string> = {
  overview: "Overview",
  step: "Step",
  tensor: "Tensor",
  why: "Why",
  watch: "Watchpoints",
  diff: "Diff",
  compare: "Compare",
};

const KEYS = [
  ["1 to 7", "Switch views"],
  ["+  -  0", "Zoom in, out, and to all steps. Or drag, or Ctrl and the wheel"],
  [",  .", "Move to earlier and later steps"],
  ["arrows, Enter", "Move in a heat map or a profile, and open what is there"],
  ["[  ]", "The previous and the next step"],
  ["k  j", "The previous and the next op. The arrows also fold"],
  ["p  n", "The previous and the next hit"],
  ["/", "Search the step"],
  ["Enter", "Open the op's tensor"],
  ["w", "Where did this come from?"],
];

function Pickers({ attempts }: { attempts: number[] }): JSX.Element {
  const { run, parameters } = useSession();
  const numbered = (numbers: number[]): [string, string][] => numbers.map((number) => [String(number), String(number)]);
  const picker = (label: string, key: string, options: [string, string][], reset = {}): JSX.Element => (
    <Choice
      label={label}
      value={parameters.get(key) ?? ""}
      options={options}
      onChange={(value) => go(linkHere({ [key]: value, ...reset }))}
    />
  );
  const traces = run.paths.map((path, i): [string, string] => [i > 0 ? "1" : "", `${i > 0 ? "B" : "A"}: ${path}`]);
  return (
    <>
      {traces.length > 1 && picker("Trace", "other", traces, { attempt: null, rank: null })}
      {run.ranks.length > 1 && picker("Rank", "rank", [["", "whole tensors"], ...numbered(run.ranks)])}
      {(attempts.length > 1 || parameters.has("attempt")) &&
        picker("Attempt", "attempt", [["", "latest"], ...numbered(attempts)])}
    </>
  );
}

export function Header(props: { view: View; attempts: number[]; onToggleTheme: () => void }): JSX.Element {
  const { run, parameters, rules, theme } = useSession();
  const help = useRef<HTMLDialogElement | null>(null);
  const showHelp = (): void => help.current?.showModal();
  // The step and the tensor view show the same place.
  const place = Object.fromEntries(["step", "tensor", "call"].map((key) => [key, parameters.get(key)]));
  const isPlaced = (view: View): boolean => view === "step" || view === "tensor";
  const linkTo = (view: View): string =>
    view !== props.view && isPlaced(view) && (isPlaced(props.view) || props.view === "why") && place.tensor
      ? link(view, place)
      : linkBack(view);
  useKeys({ "?": showHelp, ...Object.fromEntries(VIEWS.map((view, i) => [i + 1, () => go(linkTo(view))])) });
  const path = run.paths[parameters.has("other") ? 1 : 0];

  return (
    <header>
      <b class="brand">Steptape</b>
      <nav aria-label="Views">
        {VIEWS.map((view) => (
          <a key={view} href={linkTo(view)} aria-current={view === props.view ? "page" : undefined}>
            {TITLES[view]}
            {view === "watch" && rules.length > 0 && <span class="badge hit">{rules.length}</span>}
          </a>
        ))}
      </nav>
      <p class={`run ${run.state}`} title={`${path ?? ""}: ${run.status}`}>
        {run.paths.length === 1 && <code>{path?.replace(/.*\/(?=.)/, "")} </code>}
        {counted(run.steps, "step")}, {run.status}
      </p>
      <Pickers attempts={props.attempts} />
      <button class="quiet" onClick={props.onToggleTheme}>
        {theme === "dark" ? "Light" : "Dark"}
      </button>
      <button class="quiet" title="?" onClick={showHelp}>
        Keys
      </button>
      <dialog ref={help} aria-label="Keys">
        <h2>Keys</h2>
        <dl>
          {KEYS.map(([keys, action]) => (
            <div key={keys}>
              <dt>{keys}</dt>
              <dd>{action}</dd>
            </div>
          ))}
        </dl>
        <div class="spread">
          <button onClick={() => help.current?.close()}>Close</button>
          <a href={urlOf("licenses.txt")}>Licences</a>
        </div>
      </dialog>
    </header>
  );
}
