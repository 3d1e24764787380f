# FilterFL on MNIST with 80 % attackers, without one of its mechanisms at a time.
base: mnist
settings: {attack_malicious_fraction: 0.8, comm_round: 25}
grid:
  random_seed:
    - {random_seed: 0, attack_target: 7}
    - {random_seed: 1, attack_target: 0}
    - {random_seed: 2, attack_target: 3}
  defense_type:
    - filterfl
    - {filterfl_memory: 0}
    - {filterfl_strikes: false}
    - {filterfl_least_share: 0}
    - {filterfl_damp_blocs: false}
    - {filterfl_sharpen_steps: 0}
    - {filterfl_grid: 0}
