"""Draw the speed benchmark's summary: python -m benchmarks.chart < summary.json > docs/speed.svg"""

import json
import sys

COLOURS = {"raybatch": "#0b6bcb", "vllm": "#6b7280", "ray-data-llm": "#b8bec7"}
LABELS = {"raybatch": "raybatch", "vllm": "vllm.LLM.chat", "ray-data-llm": "Ray Data LLM"}
LEFT, WIDTH, BAR = 140, 520, 16


def chart(summary: dict) -> str:
    workloads = summary["workloads"]
    scale = WIDTH / max(found[name]["steady"] for found in workloads.values() for name in COLOURS if name in found)
    title = f"Seconds in steady state, {summary['device']} with {summary['cores']} cores. Shorter is better."
    shapes, y = [f'<text x="10" y="22" font-weight="bold">{title}</text>'], 40
    for workload, found in workloads.items():
        shapes.append(f'<text x="10" y="{y + 2 * BAR - 3}">{workload}</text>')
        for name in (name for name in COLOURS if name in found):
            seconds, colour = found[name]["steady"], COLOURS[name]
            length = round(seconds * scale)
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 2}" fill="{colour}"/>')
            shapes.append(f'<text x="{LEFT + length + 6}" y="{y + BAR - 4}">{seconds:.0f} {LABELS[name]}</text>')
            y += BAR
        y += BAR
    size = f'width="{LEFT + WIDTH + 140}" height="{y}"'
    top = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([top, f'<rect {size} fill="white"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    print(chart(json.load(sys.stdin)))
