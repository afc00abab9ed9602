import type { JSX } from "preact";
import { useCallback } from "preact/hooks";
import type { Elements, Picture } from "../answers";
import { clamp, counted, formatCount, formatNumber, toNumber } from "../format";
import { fractionsOf, useCanvas, type Draw } from "../parts/canvas";
import { color, shading } from "../theme";
import { percent } from "../time/StepAxis";

/** The largest finite magnitude. */
export function largestIn(picture: Picture): number {
  return Math.max(Math.abs(picture.min ?? 0), Math.abs(picture.max ?? 0));
}

export function Histogram({ picture }: { picture: Picture }): JSX.Element {
  const { histogram, min, max } = picture;
  if (min === null || max === null) return <p class="muted">No number is finite.</p>;
  const most = Math.max(...histogram);
  const edge = (bin: number): string =>
    formatNumber(min * (1 - bin / histogram.length) + max * (bin / histogram.length));
  return (
    <figure>
      <div class="histogram" role="img" aria-label="Histogram">
        {histogram.map((count, bin) => (
          <div key={bin} title={`${edge(bin)} to ${edge(bin + 1)}: ${formatCount(count)}`}>
            {count > 0 && <i style={{ height: percent(count / most) }} />}
          </div>
        ))}
      </div>
      <figcaption class="spread">
        <span>{formatNumber(min)}</span>
        <span>the tallest bar has {formatCount(most)}</span>
        <span>{formatNumber(max)}</span>
      </figcaption>
    </figure>
  );
}

/** The frame shows where the table is, and a click moves it. */
export function Tiles(props: {
  picture: Picture;
  /** The end of a colour scale that other pictures share. */
  largest?: number;
  mostHeight?: number;
  table: Elements | undefined;
  onPick: (row: number, column: number) => void;
}): JSX.Element {
  const { picture, table, largest = largestIn(picture), mostHeight = 240 } = props;
  const [across, down] = [picture.width, picture.tiles.length / picture.width];
  const draw: Draw = useCallback(
    (context, { width, height }) => {
      const shade = shading();
      const [nan, inf] = [color("nan"), color("inf")];
      const fill = (tile: number, style: string, least: number): void => {
        const [x, y] = [tile % across, Math.floor(tile / across)];
        const [left, top] = [Math.round((x * width) / across), Math.round((y * height) / down)];
        const [right, bottom] = [Math.round(((x + 1) * width) / across), Math.round(((y + 1) * height) / down)];
        context.fillStyle = style;
        context.fillRect(left, top, Math.max(right - left, least), Math.max(bottom - top, least));
      };
      const values = picture.tiles.map(toNumber);
      values.forEach((value, tile) => fill(tile, shade(Number.isFinite(value) ? value / (largest || 1) : 0), 1));
      values.forEach((value, tile) => {
        if (!Number.isFinite(value)) fill(tile, Number.isNaN(value) ? nan : inf, 3);
      });
    },
    [picture, across, down, largest],
  );
  const canvas = useCanvas(draw);
  const [rows, columns] = [down * picture.tile_rows, across * picture.tile_columns];
  const pick = (event: MouseEvent): void => {
    const { x, y } = fractionsOf(event);
    props.onPick(Math.floor(y * rows), Math.floor(x * columns));
  };
  const each = picture.tile_rows * picture.tile_columns;
  return (
    <figure>
      <div class="tiles" style={{ height: `${clamp(22 * down, 30, mostHeight)}px` }}>
        <canvas ref={canvas} role="img" aria-label="Heat map of the values" onClick={pick} />
        {table && (table.lines.length < picture.rows || table.headings.length < picture.columns) && (
          <span
            class="cursor"
            style={{
              left: percent(table.column / columns),
              top: percent(table.row / rows),
              width: percent(table.headings.length / columns),
              height: percent(table.lines.length / rows),
            }}
          />
        )}
      </div>
      <figcaption class="legend">
        <span>
          {formatNumber(-largest, 2)} <i class="ramp both" /> {formatNumber(largest, 2)}
        </span>
        {picture.inf > 0 && (
          <span>
            <i class="swatch inf whole" /> {formatCount(picture.inf)} Inf
          </span>
        )}
        {picture.nan > 0 && (
          <span>
            <i class="swatch nan" /> {formatCount(picture.nan)} NaN
          </span>
        )}
        <span>
          {counted(picture.rows, "row")} by {formatCount(picture.columns)}
          {each > 1 && `, each tile the extreme of ${formatCount(each)}`}
        </span>
      </figcaption>
    </figure>
  );
}
