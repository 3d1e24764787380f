# FilterFL against every attack on MNIST, from 50 clean rounds, beside ideal and four baselines.
base: mnist
settings: {frequency_of_the_test: 2}
pretrain: {attack_type: none, defense_type: none, attack_schedule: multiple, comm_round: 50, frequency_of_the_test: 5}
grid:
  defense_type: [none, ideal, filterfl, flame, multikrum, fltrust, rlr]
  random_seed:
    - {random_seed: 0, attack_target: 7}
    - {random_seed: 1, attack_target: 0}
    - {random_seed: 2, attack_target: 3}
  attack_type:
    - {attack_type: blended, comm_round: 38}
    - {attack_type: reflect, comm_round: 28}
    - {attack_type: sig, comm_round: 30}
    - {attack_type: wanet, comm_round: 30}
    - {attack_type: colour_filter, colour_filter_on_grey: true, comm_round: 30}
    - {attack_type: clean_label, comm_round: 30}
    - {attack_type: dba, comm_round: 30}
    - {attack_type: neurotoxin, comm_round: 30}
    - {attack_type: a3fl, comm_round: 20}
    - {attack_type: f3ba, comm_round: 38}
    - {attack_type: chameleon, comm_round: 22}
    - {attack_type: pgd, comm_round: 26}
    - {attack_type: iba, comm_round: 10}
    - {attack_type: adaptive, comm_round: 30}
    - {attack_type: adaptive, adaptive_aim: creep, comm_round: 30}
    - {attack_type: adaptive, adaptive_aim: frame, attack_malicious_fraction: 0.3, comm_round: 16}
    - {attack_type: adaptive, adaptive_aim: frame, adaptive_boost: 0.01, attack_malicious_fraction: 0.3, comm_round: 16}
    - {attack_type: badnets, attack_schedule: single, comm_round: 1}
    - {attack_type: blended, attack_schedule: single, comm_round: 1}
    - {attack_type: reflect, attack_schedule: single, comm_round: 1}
    - {attack_type: clean_label, attack_schedule: single, comm_round: 1}
    - {attack_type: dba, attack_schedule: single, comm_round: 4}
    - {attack_type: neurotoxin, attack_schedule: single, comm_round: 1}
    - {attack_type: constrain_and_scale, attack_schedule: single, comm_round: 1}
