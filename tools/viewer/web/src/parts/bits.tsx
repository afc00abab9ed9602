import type { ComponentChildren, JSX } from "preact";
import { useId, useState } from "preact/hooks";
import { Flag, type Adjacent, type Place, type StepNumber } from "../answers";
import { formatStep } from "../format";
import { press, useKeys } from "../keys";
import { go, linkHere } from "../route";
import { useSession } from "../session";

export function Badges({ flags }: { flags: number }): JSX.Element {
  return (
    <>
      {(flags & Flag.nan) !== 0 && <span class="badge nan">NaN</span>}
      {(flags & Flag.inf) !== 0 && <span class="badge inf">Inf</span>}
      {(flags & Flag.absent) !== 0 && <span class="badge absent">not recorded</span>}
      {(flags & (Flag.partial | Flag.absent)) === Flag.partial && <span class="badge absent">partly recorded</span>}
    </>
  );
}

/** Text that loses its start, and not its end, when it does not fit. */
export function Tail({ text }: { text: string }): JSX.Element {
  return (
    <span class="tail" title={text}>
      <bdi>{text}</bdi>
    </span>
  );
}

export function Source({ source }: { source: string }): JSX.Element | null {
  const [copied, setCopied] = useState("");
  if (!source) return null;
  const file = source.lastIndexOf("/") + 1;
  return (
    <p class="source">
      <code>
        <span class="muted">{source.slice(0, file)}</span>
        <strong>{source.slice(file)}</strong>
      </code>
      <button class="quiet" onClick={() => void navigator.clipboard.writeText(source).then(() => setCopied(source))}>
        {copied === source ? "Copied" : "Copy"}
      </button>
    </p>
  );
}

/** Like "step 3 · rank 1 · aten::mm · forward". */
export function Facts({ place, more = [] }: { place: Place; more?: (string | false | null)[] }): JSX.Element {
  const { run } = useSession();
  const rank = run.ranks.length > 1 && (place.rank === null ? "all ranks" : `rank ${place.rank}`);
  const facts = [formatStep(place.step), rank, place.op_type, place.op_type && place.phase, ...more];
  return <span class="muted">{facts.filter(Boolean).join(" · ")}</span>;
}

/** The source line, with what op that is. */
export function Origin({ place }: { place: Place }): JSX.Element {
  return (
    <div class="origin-line">
      <Source source={place.source} />
      {place.op_type && <span class="muted">{`${place.op_type}, ${place.phase} phase`}</span>}
    </div>
  );
}

/** It reports its text on Enter, or when it is left. */
export function Field(props: {
  label: string;
  value: string;
  onCommit: (text: string) => void;
  placeholder?: string;
  size?: number;
  suggestions?: string[];
}): JSX.Element {
  const list = useId();
  return (
    <label class="field">
      <span>{props.label}</span>
      <input
        key={props.value}
        defaultValue={props.value}
        placeholder={props.placeholder}
        size={props.size}
        list={props.suggestions && list}
        spellcheck={false}
        onChange={(event) => props.onCommit(event.currentTarget.value.trim())}
        onKeyDown={(event) => event.key === "Escape" && event.currentTarget.blur()}
      />
      {props.suggestions && (
        <datalist id={list}>
          {props.suggestions.map((text) => (
            <option key={text} value={text} />
          ))}
        </datalist>
      )}
    </label>
  );
}

export function Choice(props: {
  label: string;
  value: string;
  options: readonly (readonly [value: string, text: string])[];
  onChange: (value: string) => void;
}): JSX.Element {
  return (
    <label class="field">
      <span>{props.label}</span>
      <select value={props.value} onChange={(event) => props.onChange(event.currentTarget.value)}>
        {props.options.map(([value, text]) => (
          <option key={value} value={value}>
            {text}
          </option>
        ))}
      </select>
    </label>
  );
}

export function Switch(props: {
  on: boolean;
  onChange: (on: boolean) => void;
  children: ComponentChildren;
}): JSX.Element {
  return (
    <label class="switch">
      <input type="checkbox" checked={props.on} onChange={(event) => props.onChange(event.currentTarget.checked)} />
      {props.children}
    </label>
  );
}

export function StepPicker({ step, adjacent }: { step: string; adjacent?: Adjacent }): JSX.Element {
  const moveTo = (to: StepNumber | null | undefined): (() => void) | undefined =>
    to === null || to === undefined ? undefined : () => go(linkHere({ step: to }));
  const [back, forward] = [moveTo(adjacent?.previous), moveTo(adjacent?.next)];
  useKeys({ "[": back, "]": forward });
  return (
    <div class="group">
      <Field label="Step" value={step} size={7} onCommit={(text) => go(linkHere({ step: text }))} />
      <button aria-label="Previous step" title="Previous step  [" disabled={!back} onClick={() => press("[")}>
        ‹
      </button>
      <button aria-label="Next step" title="Next step  ]" disabled={!forward} onClick={() => press("]")}>
        ›
      </button>
    </div>
  );
}
