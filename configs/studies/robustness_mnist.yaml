# FilterFL on MNIST across skew, attackers, round sizes, LDP and 100 classes, beside ideal and four baselines.
base: mnist
settings: {comm_round: 50}
grid:
  defense_type: [none, ideal, filterfl, flame, multikrum, fltrust, rlr]
  random_seed:
    - {random_seed: 0, attack_target: 7}
    - {random_seed: 1, attack_target: 0}
    - {random_seed: 2, attack_target: 3}
  partition_alpha:
    - {partition_method: homo}
    - 1
    - 0.5
    - 0.1
    - {attack_malicious_fraction: 0.2}
    - {attack_malicious_fraction: 0.5}
    - {attack_malicious_fraction: 0.8}
    - {attack_poison_rate: 0.05, comm_round: 100}
    - {attack_target: [0, 2, 4, 6, 8]}
    - {attack_epochs: 2, attack_learning_rate: 0.02, comm_round: 100}
    - {attack_start_round: 50, comm_round: 100}
    - {client_num_per_round: 5}
    - {client_num_per_round: 50, comm_round: 30}
    - {client_num_per_round: 100, comm_round: 30}
    - {ldp_epsilon: 30, ldp_clients: honest, comm_round: 100}
    - {dataset: mnist_pairs, comm_round: 40}
