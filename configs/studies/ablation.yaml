# FilterFL on MNIST without one of its mechanisms at a time, each in a case where it acts.
base: mnist
settings: {defense_type: filterfl, comm_round: 50}
grid:
  random_seed:
    - {random_seed: 0, attack_target: 7}
    - {random_seed: 1, attack_target: 0}
    - {random_seed: 2, attack_target: 3}
    - {random_seed: 3, attack_target: 5}
  partition_alpha:
    - 0.1
    - {partition_alpha: 0.1, filterfl_sharpen_steps: 0}
    - {partition_alpha: 0.1, filterfl_grid: 0}
    - {partition_alpha: 0.1, filterfl_memory: 0}
    - {partition_alpha: 0.1, filterfl_strikes: false}
    - {attack_poison_rate: 0.05, comm_round: 100}
    - {attack_poison_rate: 0.05, comm_round: 100, filterfl_strikes: false}
    - {attack_malicious_fraction: 0.8}
    - {attack_malicious_fraction: 0.8, filterfl_damp_blocs: false}
    - {attack_malicious_fraction: 0.8, filterfl_least_share: 0}
