import type { ComponentChildren, JSX } from "preact";
import type { Lead, Suspect } from "../answers";
import { Tail } from "../parts/bits";
import { useSession } from "../session";
import { linkInto, SIDES, titleOf, type Side } from "./sides";

const SHOWN_AT_FIRST = 3;

export function CodeLine({ source, text }: { source: string; text: string }): JSX.Element {
  return (
    <span class="code-line">
      <span class="muted" title={source}>
        {source.slice(source.lastIndexOf("/") + 1)}
      </span>
      <code>{text}</code>
    </span>
  );
}

/** An op with its source line. It leads to the step view, if that has the op. */
export function PlaceCard(props: { side: Side; place: Lead; children?: ComponentChildren }): JSX.Element {
  const { place } = props;
  const { parameters } = useSession();
  const lines = [
    [place.source, place.source_text],
    [place.user_source, place.user_source_text],
  ].filter(([source], i) => source && (i === 0 || source !== place.source));
  const facts = [place.op_type, place.phase !== "forward" && place.phase, place.call > 0 && `call ${place.call}`];
  return (
    <a class="node place" href={place.in_step ? linkInto("step", props.side, place, parameters) : undefined}>
      <span class="spread">
        <span class="node-name">
          <Tail text={place.tensor || place.scope} />
        </span>
        <span class="muted">{facts.filter(Boolean).join(" · ")}</span>
      </span>
      {lines.map(([source = "", text = ""]) => (
        <CodeLine key={source} source={source} text={text} />
      ))}
      {props.children}
    </a>
  );
}

function Column({ title, side, suspects }: { title: string; side: Side; suspects: Suspect[] }): JSX.Element {
  const cards = suspects.map((suspect, i) => (
    <PlaceCard key={i} side={side} place={suspect}>
      {suspect.arguments && <code class="muted">{suspect.arguments}</code>}
    </PlaceCard>
  ));
  const later = cards.slice(SHOWN_AT_FIRST);
  const heading = `${title} in ${titleOf(side)}`;
  return (
    <section class="cards" aria-label={heading}>
      <h2>{heading}</h2>
      {cards.length === 0 && <p class="muted">None.</p>}
      {cards.slice(0, SHOWN_AT_FIRST)}
      {later.length > 0 && (
        <details>
          <summary>{later.length} more</summary>
          <div class="cards">{later}</div>
        </details>
      )}
    </section>
  );
}

/** Those of A beside those of B. */
export function Suspects({ title, both }: { title: string; both: Record<Side, Suspect[]> }): JSX.Element {
  return (
    <div class="sides">
      {SIDES.map((side) => (
        <Column key={side} title={title} side={side} suspects={both[side]} />
      ))}
    </div>
  );
}
