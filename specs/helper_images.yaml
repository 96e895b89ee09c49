doc: Monet's helper images. Each informs the text only through the latents that follow it.

layout:
  - prompt
  - repeat: any
    of: [helper, latent: {min: 1}, text: {generated: true}]

rules:
  - all sees all except helper causally
  - helper[i], latent[i] sees helper[i] causally

checks:
  through_latents: text never reaches helper except via latent
  own_latents: latent[i] never sees helper[!=i]
  helper_arrives: text[i] reaches helper[i] within 2 layers
  no_future: all never reaches later all
