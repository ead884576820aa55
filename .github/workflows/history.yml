# Measures the releases that have no results yet, commits the results and publishes the site.
# docs/history.md says how to set it up, and how to run the same steps by hand.
# GitHub kills a hosted job at six hours, with no upload. So each sweep is stopped before that,
# what it finished is kept, and the next run takes up the rest.
name: history

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
    inputs:
      torch:
        description: "Releases, such as all, latest or 2.1..2.6"
        default: all
      again:
        description: Measure again what is already stored
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: history

env:
  SPEC: ${{ inputs.torch || 'all' }}
  AGAIN: ${{ inputs.again && '--again' || '' }}

jobs:
  releases:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -e .
      - run: python scripts/refresh_releases.py
      - uses: actions/upload-artifact@v4
        with:
          name: release-table
          path: src/torchleak/releases/releases.json

  measure:
    needs: releases
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        shard: [1, 2, 3, 4, 5, 6]
    runs-on: ${{ matrix.os }}
    env:
      TORCHLEAK_CACHE_GB: "8"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: release-table
          path: src/torchleak/releases
      - run: pip install -e .
      # Every shard gets other hardware, so timings from hosted runners would not compare.
      # A hosted Mac may report mps and refuse its use: those rows are then `unsupported`.
      - run: >-
          torchleak run --torch "$SPEC" ${AGAIN:+"$AGAIN"} --shard ${{ matrix.shard }}/6
          --machine github-${{ matrix.os }} --verdicts-only --no-publish
        timeout-minutes: 330
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: results-${{ matrix.os }}-${{ matrix.shard }}
          path: results

  measure-gpu:
    needs: releases
    if: vars.GPU_RUNNER != ''
    runs-on: ${{ vars.GPU_RUNNER }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: release-table
          path: src/torchleak/releases
      - run: pip install -e .
      - run: >-
          torchleak run --torch "$SPEC" ${AGAIN:+"$AGAIN"} --device cuda
          --machine github-gpu --no-publish
        timeout-minutes: 330
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: results-gpu
          path: results

  merge:
    needs: [releases, measure, measure-gpu]
    # What a failed shard did finish is merged too, and the next run takes up the rest.
    if: ${{ !cancelled() && needs.releases.result == 'success' }}
    runs-on: ubuntu-latest
    permissions:
      contents: write
    # deploy-pages refuses two artifacts of one name, and a re-run keeps the earlier attempt's. The
    # name is an output because `deploy` may be re-run alone, as a later attempt.
    outputs:
      site: site-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.ref }}
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          name: release-table
          path: src/torchleak/releases
      - uses: actions/download-artifact@v4
        with:
          pattern: results-*
          path: ${{ runner.temp }}/shards
      - run: pip install -e .
      - run: torchleak merge "$RUNNER_TEMP"/shards/*
      - run: torchleak publish
      - uses: actions/upload-pages-artifact@v3
        with:
          name: site-${{ github.run_attempt }}
          path: html
      - name: Commit the results, so that the next run skips them
        run: |
          git add results src/torchleak/releases/releases.json
          git diff --cached --quiet && exit
          git config user.name "github-actions[bot]"
          git config user.email "github-actions[bot]@users.noreply.github.com"
          git commit -m "Add the results of run $GITHUB_RUN_ID"
          git pull --rebase
          git push

  deploy:
    needs: merge
    if: ${{ !cancelled() && needs.merge.result == 'success' }}
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
        with:
          artifact_name: ${{ needs.merge.outputs.site }}
