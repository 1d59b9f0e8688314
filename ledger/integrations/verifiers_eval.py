"""`python -m prefix_ledger.integrations.verifiers_eval` is `vf-eval`, with each episode named for the gateway.

verifiers does not number a task's rollouts, and on `--resume` only counts those that it has logged. So each gets the
lowest number that no logged or running one has, and is logged with it.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable
from typing import Any

from verifiers.v1.cli.eval import main, resume
from verifiers.v1.cli.output import output_path
from verifiers.v1.clients.eval import EvalClient
from verifiers.v1.env import Env

_INFO = "prefix_ledger_episode"


class _Episodes:
    def __init__(self) -> None:
        self._folder = ""
        self._taken: set[str] = set()
        self._by_trace: dict[str, str] = {}

    def _next(self, task: Any) -> str:
        names = (hashlib.sha256(f"{self._folder}\n{task.hash}\n{n}".encode()).hexdigest() for n in itertools.count())
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name

    def install(self) -> None:
        run_eval, load, run_slot = main.run_eval, resume.load, Env.run_slot

        def run_eval_in_folder(config: Any) -> Any:
            self._folder = str(output_path(config).resolve())  # so that another evaluation gets other samples
            return run_eval(config)

        def load_names(folder: Any, tasks: Any, rollouts: int, is_complete: Callable[[Any], bool]) -> Any:
            def note(episode: Any) -> bool:
                # A failed one keeps its name too, so that its second try is a new draw.
                self._taken.update(trace.info[_INFO] for trace in episode.traces if _INFO in trace.info)
                return is_complete(episode)

            return load(folder, tasks, rollouts, note)

        def run_named_slot(env: Any, slot: Any, *arguments: Any) -> Any:
            name = self._next(slot.task)

            def on_trace(trace: Any) -> None:
                trace.info[_INFO] = self._by_trace[trace.id] = name

            return run_slot(env, slot, *arguments, on_trace=on_trace)

        main.run_eval, resume.load, Env.run_slot = run_eval_in_folder, load_names, run_named_slot
        EvalClient.get_response, EvalClient.relay = map(self._naming, (EvalClient.get_response, EvalClient.relay))

    def _naming(self, ask: Callable[..., Any]) -> Callable[..., Any]:
        def ask_with_name(*arguments: Any, **options: Any) -> Any:
            if name := self._by_trace.get(options.get("session_id", "")):
                options["headers"] = {**(options.get("headers") or {}), "X-Prefix-Ledger-Episode": name}
            return ask(*arguments, **options)

        return ask_with_name


if __name__ == "__main__":
    _Episodes().install()
    main.main()
