"""A PyTorch classifier of your own. As a program, this trains it, and writes its weights and some points to test."""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch


def network() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 3))


class Predictor:
    def __init__(self, path: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = network().to(self.device).eval()
        self.model.load_state_dict(torch.load(path, map_location=self.device))

    @torch.inference_mode()
    def predict(self, rows: list[dict]) -> list[dict]:
        points = torch.tensor([row["point"] for row in rows], device=self.device)
        scores, labels = self.model(points).softmax(-1).max(-1)
        return [{"label": label, "score": score} for label, score in zip(labels, scores, strict=True)]


def train(folder: Path) -> None:
    """The class of a point is the ring around the origin in which it lies."""
    torch.manual_seed(0)
    points = torch.randn(2000, 2)
    rings = points.norm(dim=1).long().clamp(max=2)
    model = network()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(60):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(points[:1000]), rings[:1000]).backward()
        optimiser.step()
    folder.mkdir(exist_ok=True)
    torch.save(model.state_dict(), folder / "rings.pt")
    pq.write_table(
        pa.table({"point": points[1000:].tolist(), "ring": rings[1000:].tolist()}), folder / "points.parquet"
    )


if __name__ == "__main__":
    train(Path(sys.argv[1]))
