# A defense of your own against three others, over two attacks and three seeds.
base: demo
settings: {plugins: my_defense.py, comm_round: 20}
grid:
  attack_type: [badnets, blended]
  defense_type: [norm_gate, filterfl, krum, median]
  random_seed: [0, 1, 2]
