# Table 4 of the paper: every defense on MNIST, by the share of attackers.
base: mnist
settings: {filterfl_paper_rho: 0.3}
grid:
  attack_malicious_fraction: [0.1, 0.2, 0.5, 0.8]
  defense_type:
    [{attack_type: none, defense_type: none}, none, krum, median, rlr, trimmed_mean, weak_dp, flame,
     fltrust, flip, fldetector, fedredefense, filterfl, filterfl_paper]
  random_seed: [0, 1, 2]
small:
  settings:
    comm_round: 30
    flip_warmup_steps: 20
    flip_steps: 3
    flip_refine_steps: 0
    fedredefense_first_iterations: 50
    fedredefense_iterations: 50
    fldetector_cold_start: 10
  grid: {random_seed: 0, attack_malicious_fraction: [0.2, 0.8]}
