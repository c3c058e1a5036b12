"""`python -m tests.serving.engine JOB` runs one engine, and adds what it gave to that JSON file."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def main(path):
    job = json.loads(path.read_text()) | {"tokens": [], "logprobs": []}
    llm = LLM(**job["options"], worker_extension_cls="tests.serving.probes.Probes")
    llm.collective_rpc("mark_the_start")
    how = SamplingParams(
        temperature=0, max_tokens=3, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    for each in llm.generate([{"prompt_token_ids": ids} for ids in job["prompts"]], how):
        tokens = [*each.prompt_token_ids, *each.outputs[0].token_ids]
        given = [*each.prompt_logprobs[1:], *each.outputs[0].logprobs]
        job["tokens"].append(tokens)
        job["logprobs"].append([p[t].logprob for p, t in zip(given, tokens[1:], strict=True)])
    path.write_text(json.dumps(job | {"ranks": llm.collective_rpc("describe")}))
    llm.llm_engine.engine_core.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
