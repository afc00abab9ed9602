import type { JSX } from "preact";
import type { Hit, Span } from "../answers";
import { formatSpan } from "../format";
import { link } from "../route";
import { usePlaceLink, useSession } from "../session";
import { percent, useAxis } from "./StepAxis";

const SLOTS = 200; // Of the symbols of one kind that would overlap, the first is shown.
const SYMBOLS = { evicted: "", gap: "", hit: "●", restart: "↻", trigger: "⚑", finding: "◆" };

interface Mark extends Span {
  kind: keyof typeof SYMBOLS;
  text: string;
  href?: string;
}

/** Findings, hits, triggers, restarts and what is missing. */
export function Marks(): JSX.Element | null {
  const { run, findings, hits } = useSession();
  const axis = useAxis();
  const placeLink = usePlaceLink();
  const markOf = (kind: Mark["kind"], hit: Hit): Mark => {
    const step = hit.step === "initial" ? (run.span?.first ?? 0) : hit.step;
    return { kind, first: step, last: step, text: `${hit.rule} in ${hit.tensor}`, href: placeLink("step", hit) };
  };
  const all: Mark[] = [
    ...run.landmarks.map((mark) => ({
      ...mark,
      href: SYMBOLS[mark.kind] && link("step", { step: mark.first < 0 ? "initial" : mark.first, tensor: mark.tensor }),
    })),
    ...(hits.data?.hits.map((hit) => markOf("hit", hit)) ?? []),
    ...(findings.data?.hits.map((hit) => markOf("finding", hit)) ?? []),
  ];
  const kinds = (Object.keys(SYMBOLS) as Mark["kind"][]).filter((kind) => all.some((mark) => mark.kind === kind));
  if (kinds.length === 0) return null;

  return (
    <div class="marks">
      {kinds.reverse().map((kind) => {
        const slots = new Map<number, Mark>();
        all.forEach((mark, i) => {
          const slot = SYMBOLS[kind] ? Math.floor(SLOTS * axis.fractionOf(mark.first)) : i;
          if (mark.kind === kind && mark.last >= axis.first && mark.first <= axis.last && !slots.has(slot))
            slots.set(slot, mark);
        });
        return (
          <div class="track" key={kind}>
            <span class="track-name">{kind === "evicted" ? kind : `${kind}s`}</span>
            <div class="lane">
              {[...slots].map(([slot, mark]) => {
                const title = `${formatSpan(mark)}: ${mark.text}`;
                const left = axis.fractionOf(Math.max(mark.first, axis.first));
                const width = axis.fractionOf(Math.min(mark.last, axis.last) + 1) - left;
                return mark.href ? (
                  <a
                    key={slot}
                    class={`mark ${kind}`}
                    style={{ left: percent(left + width / 2) }}
                    href={mark.href}
                    title={title}
                    aria-label={title}
                    tabIndex={kind === "hit" ? -1 : 0}
                    draggable={false}
                  >
                    {SYMBOLS[kind]}
                  </a>
                ) : (
                  <span
                    key={slot}
                    class="stretch"
                    role="img"
                    style={{ left: percent(left), width: percent(width) }}
                    title={title}
                  />
                );
              })}
            </div>
          </div>
        );
      })}
    </div>
  );
}
