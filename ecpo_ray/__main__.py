from ecpo_ray.cli.main import main

main()
