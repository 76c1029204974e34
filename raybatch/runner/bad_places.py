"""Where engines have failed for good, so that the next execution goes elsewhere."""

import dataclasses
from dataclasses import dataclass, field

from raybatch.engines.contract import EngineSpec
from raybatch.pipeline.roster import Place
from raybatch.runtime import cluster

_MOST_MOVES = 2  # without a row done. Then the cause is the model or the job, and not a machine


@dataclass
class BadPlaces:
    most_replicas: int = 1
    nodes: set[str] = field(default_factory=set)  # which get no replica
    gpus: set[Place] = field(default_factory=set)  # on nodes that are still needed. A replica there stands aside
    _moves: int = 0

    def add(self, places: set[Place], engine: EngineSpec, has_done_rows: bool) -> bool:
        """Whether any place is left to try."""
        self._moves = 1 if has_done_rows else self._moves + 1
        demand, nodes = engine.demand, self.nodes | {each.node for each in places}
        if self._moves > _MOST_MOVES or engine.placement.keys() & {"label_selector", "ray_remote_args_fn"}:
            return False
        room = demand.replicas_on(cluster.gpus_per_node(without=nodes))
        spoilt = self.gpus | places
        wanted = max(demand.replicas, min(self.most_replicas, demand.replicas_on(cluster.gpus_per_node())))
        if room < wanted and all(each.gpus for each in places) and len(spoilt) < wanted:
            self.gpus = spoilt
        elif room:
            self.nodes = nodes
        else:
            return False
        return True

    def avoided_by(self, engine: EngineSpec) -> EngineSpec:
        if not self.nodes:
            return engine
        selector = {"label_selector": {cluster.NODE_LABEL: f"!in({','.join(sorted(self.nodes))})"}}
        return dataclasses.replace(engine, placement=engine.placement | selector)
