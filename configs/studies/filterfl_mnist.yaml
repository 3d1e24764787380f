# The FilterFL variants on MNIST for 50 rounds, with and without BadNets, on three seeds and targets.
base: mnist
settings: {comm_round: 50}
grid:
  defense_type:
    - none
    - ideal
    - filterfl
    - {defense_type: filterfl_paper, filterfl_paper_rho: 0.3}
    - filterfl_released
    - {defense_type: none, attack_type: none}
    - {defense_type: filterfl, attack_type: none}
  random_seed:
    - {random_seed: 0, attack_target: 7}
    - {random_seed: 1, attack_target: 0}
    - {random_seed: 2, attack_target: 3}
