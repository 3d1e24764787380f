# FilterFL on MNIST without one of its mechanisms at a time, each in a case where it acts.
base: mnist
settings: {defense_type: filterfl}
grid:
  case:
    - &majority {attack_malicious_fraction: 0.8, random_seed: 3, attack_target: 5, comm_round: 15}
    - {<<: *majority, filterfl_majority_ratio: 1000000}
    - {<<: *majority, filterfl_sharpen_steps: 0}
    - &shots
      attack_type: dba
      attack_schedule: single
      comm_round: 4
      pretrain: {attack_type: none, defense_type: none, attack_schedule: multiple, comm_round: 50}
    - {<<: *shots, filterfl_least_length: 1000}
