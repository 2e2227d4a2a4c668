# Tables 4 and 18: RBI and FTBI compared with other models.
#   detinfuse study --config table_4.yaml
aggregate: paper
published: [BLIP-2, InstructBLIP, Qwen-VL, Qwen-VL-Chat, SPHINX]
arms:
  base_7b:
    recipe: base_7b.yaml
    published: LLaVA-1.5-7B
  rbi_7b:
    recipe: rbi_7b.yaml
    published: RBI-7B
  ftbi_7b:
    recipe: ftbi_7b.yaml
    published: FTBI-7B
  base_13b:
    recipe: base_13b.yaml
    published: LLaVA-1.5-13B
  rbi_13b:
    recipe: rbi_13b.yaml
    published: RBI-13B
  ftbi_13b:
    recipe: ftbi_13b.yaml
    published: FTBI-13B
