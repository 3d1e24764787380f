# The MNIST column of the paper's Table 2, for every defense. FLIP, FedREDefense, DeepSight and Indicator have reduced budgets.
base: mnist
grid:
  random_seed: [0, 1, 2]
  defense_type:
    - {defense_type: none, attack_type: none}
    - none
    - ideal
    - krum
    - multikrum
    - median
    - rlr
    - trimmed_mean
    - weak_dp
    - flame
    - fltrust
    # The official values for MNIST, but for the steps: 400, 200 and 50.
    - defense_type: flip
      flip_warmup_steps: 150
      flip_steps: 8
      flip_refine_steps: 0
      flip_samples: 1
      flip_success: 0.9
      flip_largest_mask: 0.125
    - fldetector
    - {defense_type: fedredefense, fedredefense_first_iterations: 200, fedredefense_iterations: 200}
    - foolsgold
    - {defense_type: deepsight, deepsight_samples: 256}
    - multi_metrics
    - {defense_type: indicator, indicator_samples: 200, indicator_epochs: 60}
    - alignins
    - {defense_type: filterfl_paper, filterfl_paper_rho: 0.3}
    - filterfl
small:
  base: demo
  settings: {comm_round: 10}
  grid: {random_seed: 0, defense_type: [none, krum, median, flame, filterfl]}
