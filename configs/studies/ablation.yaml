# FilterFL on MNIST without one of its mechanisms at a time, each in a case where it acts.
base: mnist
settings: {defense_type: filterfl, comm_round: 8}
grid:
  case:
    - {partition_alpha: 0.1, comm_round: 50}
    - {partition_alpha: 0.1, comm_round: 50, filterfl_history: 0}
    - {attack_malicious_fraction: 0.8, random_seed: 3, attack_target: 5}
    - {attack_malicious_fraction: 0.8, random_seed: 3, attack_target: 5, filterfl_sharpen_steps: 0}
    - {attack_malicious_fraction: 0.8, random_seed: 3, attack_target: 5, filterfl_majority_ratio: 1000000}
