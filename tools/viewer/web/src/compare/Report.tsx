import type { ComponentChildren, JSX } from "preact";
import type { Comparison, Lead } from "../answers";
import { formatNumber, sentence } from "../format";
import { useSession } from "../session";
import { CodeLine, PlaceCard, Suspects } from "./Places";
import { linkInto, SIDES, titleOf, type Side } from "./sides";

const TONES = { equivalent: "good", different: "bad", undecided: "unsure" };

function Listing(props: { title: string; headings: string[]; rows: ComponentChildren[][] }): JSX.Element | null {
  if (props.rows.length === 0) return null;
  return (
    <table class="listing" aria-label={props.title}>
      <thead>
        <tr>
          {props.headings.map((heading) => (
            <th key={heading}>{heading}</th>
          ))}
        </tr>
      </thead>
      <tbody>
        {props.rows.map((cells, row) => (
          <tr key={row}>
            {cells.map((cell, column) => (
              <td key={column}>{cell}</td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}

export function Verdict({ comparison }: { comparison: Comparison }): JSX.Element {
  const { verdict, harm } = comparison;
  // Where precision does harm, the same mathematics is no good news.
  const tone = harm.length > 0 ? "bad" : TONES[verdict];
  // The report's sentences repeat the harm, which has its own place here.
  const [headline, ...details] = [comparison.message, ...comparison.details].filter(
    (text) => !harm.some(({ message }) => text.endsWith(message)),
  );
  return (
    <section class={`verdict ${tone}`} aria-label="Verdict">
      {harm.map((each, i) => (
        <div key={i} class="cards harm">
          <h2>
            <span class="badge nan">precision does harm</span> {sentence(each.message)}
          </h2>
          <PlaceCard side={each.side} place={each} />
        </div>
      ))}
      <h1>{headline}</h1>
      {details.map((text) => (
        <p key={text}>{text}</p>
      ))}
    </section>
  );
}

function ErrorSources({ sources }: { sources: Comparison["error_sources"] }): JSX.Element | null {
  const { parameters } = useSession();
  if (sources.length === 0) return null;
  const name = (place: Lead & { side: Side }): ComponentChildren =>
    place.in_step ? (
      <a href={linkInto("step", place.side, place, parameters)}>{place.tensor}</a>
    ) : (
      <code>{place.tensor}</code>
    );
  return (
    <section class="cards error-sources">
      <h2>The ops that add most error</h2>
      <Listing
        title="The ops that add most error"
        headings={["run", "op", "dtype", "error added", "error after it", "line"]}
        rows={sources.map((each) => [
          titleOf(each.side),
          name(each),
          each.dtype,
          formatNumber(each.added, 2),
          formatNumber(each.error, 2),
          <CodeLine key="line" source={each.source} text={each.source_text} />,
        ])}
      />
    </section>
  );
}

/** What the verdict rests on. */
export function Evidence({ comparison }: { comparison: Comparison }): JSX.Element {
  const { constants, suspects, fed_by, results } = comparison;
  const fed = SIDES.flatMap((side) => fed_by[side]).length;
  return (
    <>
      {SIDES.some((side) => suspects[side].length > 0) && <Suspects title="Suspects" both={suspects} />}
      <Listing
        title="Constants"
        headings={["where the constants differ", "A", "B"]}
        rows={constants.map(({ name, a, b }) => [name, a, b].map((text, i) => <code key={i}>{text || "–"}</code>))}
      />
      {fed > 0 && (
        <details>
          <summary>The views, indices and inputs that fed the suspects ({fed})</summary>
          <Suspects title="Feeders" both={fed_by} />
        </details>
      )}
      <ErrorSources sources={comparison.error_sources} />
      {results.length > 0 && (
        <details>
          <summary>The results that were compared ({results.length})</summary>
          <Listing
            title="Results"
            headings={["result", "distance in float64", "in the runs' own dtypes"]}
            rows={results.map(({ name, gap, error }) => [name, formatNumber(gap, 2), formatNumber(error, 2)])}
          />
        </details>
      )}
    </>
  );
}
