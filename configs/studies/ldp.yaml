# Table 16 of the paper: MNIST under client-side LDP, with and without BadNets and FilterFL.
base: mnist
grid:
  ldp_epsilon: [inf, 30, 20, 10, 5, 1]
  defense_type:
    - {defense_type: none, attack_type: none}
    - {defense_type: none, ldp_clients: honest}
    - {defense_type: filterfl, ldp_clients: honest}
    - {defense_type: none, ldp_clients: all}
    - {defense_type: filterfl, ldp_clients: all}
small:
  settings: {comm_round: 30}
  grid:
    ldp_epsilon: [30, 1]
    defense_type:
      - {defense_type: none, attack_type: none}
      - {defense_type: none, ldp_clients: all}
