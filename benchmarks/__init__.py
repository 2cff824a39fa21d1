"""Speed and memory, as ratios against baselines from the same run. See docs/performance.md."""
