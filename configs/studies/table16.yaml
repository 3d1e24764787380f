# Table 16 of the paper: MNIST under local differential privacy.
base: mnist
settings: {filterfl_paper_rho: 0.3}
grid:
  ldp_epsilon: [inf, 30, 20, 10, 5, 1]
  ldp_clients: [honest, all]
  defense_type: [{attack_type: none, defense_type: none}, none, filterfl, filterfl_paper]
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 30}
  grid: {random_seed: 0, ldp_epsilon: [30, 5]}
