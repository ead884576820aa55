"""The workflow that publishes the history."""

from pathlib import Path

import yaml

WORKFLOW = Path(__file__).parents[1] / ".github/workflows/history.yml"
JOBS = yaml.safe_load(WORKFLOW.read_text())["jobs"]


def inputs_of(job, action):
    [step] = (step for step in JOBS[job]["steps"] if action in step.get("uses", ""))
    return step["with"]


def test_a_rerun_deploys_the_one_site_that_its_last_merge_uploaded():
    name = inputs_of("merge", "upload-pages-artifact")["name"]
    assert "${{ github.run_attempt }}" in name
    assert JOBS["merge"]["outputs"]["site"] == name
    assert inputs_of("deploy", "deploy-pages")["artifact_name"] == "${{ needs.merge.outputs.site }}"
