import { useEffect, useState } from "preact/hooks";

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

export function applyTheme(): string {
  const theme = localStorage.getItem("theme") ?? (prefersDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  return theme;
}

/** The system's, until it is switched. */
export function useTheme(): [string, () => void] {
  const [theme, setTheme] = useState(applyTheme);
  useEffect(() => {
    prefersDark.onchange = () => setTheme(applyTheme());
  }, []);
  const toggle = (): void => {
    if ((theme === "dark") !== prefersDark.matches) localStorage.removeItem("theme");
    else localStorage.setItem("theme", theme === "dark" ? "light" : "dark");
    setTheme(applyTheme());
  };
  return [theme, toggle];
}

/** One of the variables of theme.css, for a canvas. */
export function color(name: string): string {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

const SHADES = 32;

function channelsOf(hex: string): number[] {
  const digits = hex.length === 4 ? hex.replace(/\w/g, "$&$&") : hex;
  return [1, 3, 5].map((at) => parseInt(digits.slice(at, at + 2), 16));
}

/** Gives the colour for a number from -1 to 1: grey below 0, and blue above. */
export function shading(): (level: number) => string {
  const stops = ["low-2", "low-1", "level", "high-1", "high-2"].map((name) => channelsOf(color(name)));
  const shades = Array.from({ length: 2 * SHADES + 1 }, (_, i) => {
    const position = (2 * i) / SHADES;
    const [from = [], to = from] = stops.slice(Math.floor(position));
    const mixed = from.map((channel, c) => Math.round(channel + ((to[c] ?? 0) - channel) * (position % 1)));
    return `rgb(${mixed.join(" ")})`;
  });
  return (level) => shades[Math.round((Math.max(-1, Math.min(1, level)) + 1) * SHADES)] ?? "transparent";
}
