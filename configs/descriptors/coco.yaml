# Model-written descriptors of COCO's 80 classes. Copy this file, edit it, and set dvdet.descriptors to it.
# A descriptor that starts with "like" is a subtype or a synonym of the class. Any other one completes
# "a photo of a CLASS with".
person: [like a man, like a woman, like a child, like a human, like a pedestrian, like a spectator, a face, two arms,
  two legs, hair on the head]
bicycle: [like a bike, like a mountain bike, like a road bicycle, like a parked bicycle, like a city bike,
  like a pedal cycle, two spoked wheels, handlebars, a saddle, pedals]
car: [like a sedan, like a parked car, like an automobile, like a taxi, like an suv, like a minivan, four wheels,
  a windshield, headlights, side doors]
motorcycle: [like a motorbike, like a motor scooter, like a dirt bike, like a parked motorcycle, like a moped,
  like a racing motorcycle, two thick tyres, an exposed engine, a fuel tank, handlebars]
airplane: [like a jet, like an airliner, like an aircraft, like a propeller plane, like a fighter jet, like a plane,
  two long wings, a tail fin, jet engines, a long fuselage]
bus: [like a city bus, like a double-decker bus, like a school bus, like a coach bus, like a shuttle bus,
  like a tour bus, a long boxy body, a row of large windows, a destination sign, folding doors]
train: [like a railway train, like a passenger train, like a freight train, like a tram, like a steam train,
  like a subway train, a locomotive, linked carriages, steel wheels on rails, rows of windows]
truck: [like a pickup truck, like a lorry, like a delivery truck, like a fire truck, like a semi truck, like a van,
  a cargo bed, a high cab, large wheels, a big grille]
boat: [like a sailboat, like a ship, like a motorboat, like a canoe, like a yacht, like a fishing boat, a hull,
  a pointed bow, a mast, sails]
traffic light: [like a traffic signal, like a stoplight, like a red traffic light, like a green traffic light,
  like a street signal, like a pedestrian signal, a red light, a green light, an amber light, three round lamps]
fire hydrant: [like a hydrant, like a fireplug, like a red fire hydrant, like a yellow fire hydrant,
  like a street hydrant, like an old hydrant, a short iron barrel, side nozzles, a domed cap, red paint]
stop sign: [like a red stop sign, like an octagonal sign, like a stop road sign, like a street stop sign,
  like a small stop sign, like an old stop sign, eight sides, a red face, white letters, the word stop]
parking meter: [like a coin parking meter, like a parking pay station, like a street meter, like a double parking meter,
  like an old parking meter, like a parking ticket machine, a coin slot, a small display, a rounded head, a metal post]
bench: [like a park bench, like a wooden bench, like a metal bench, like a garden bench, like a stone bench, like a pew,
  a long seat, wooden slats, a backrest, armrests]
bird: [like a seagull, like a pigeon, like a duck, like a small bird, like a flying bird, like a parrot, feathers,
  a beak, two wings, thin legs]
cat: [like a kitten, like a house cat, like a tabby cat, like a black cat, like a sleeping cat, like a white cat,
  pointed ears, whiskers, soft fur, a long tail]
dog: [like a puppy, like a pet dog, like a small dog, like a large dog, like a black dog, like a brown dog, a snout,
  floppy ears, a furry coat, four legs]
horse: [like a pony, like a brown horse, like a white horse, like a racehorse, like a foal, like a black horse, a mane,
  a long face, hooves, a long tail]
sheep: [like a lamb, like a ram, like a woolly sheep, like a grazing sheep, like a white sheep, like a ewe, thick wool,
  a white fleece, thin legs, a black face]
cow: [like a bull, like a calf, like a dairy cow, like an ox, like a brown cow, like a grazing cow, a large body,
  black and white patches, horns, an udder]
elephant: [like an african elephant, like an asian elephant, like a baby elephant, like a grey elephant,
  like a large elephant, like a walking elephant, a long trunk, large ears, tusks, grey wrinkled skin]
bear: [like a brown bear, like a polar bear, like a black bear, like a grizzly bear, like a bear cub, like a wild bear,
  thick fur, round ears, a broad snout, large paws]
zebra: [like a striped zebra, like a grazing zebra, like a young zebra, like a wild zebra, like a standing zebra,
  like a plains zebra, black and white stripes, an upright mane, a dark muzzle, striped legs]
giraffe: [like a tall giraffe, like a young giraffe, like a standing giraffe, like a wild giraffe,
  like a spotted giraffe, like a walking giraffe, a very long neck, brown patches, long thin legs, two small horns]
backpack: [like a rucksack, like a school bag, like a knapsack, like a black backpack, like a hiking pack,
  like a daypack, shoulder straps, zippers, a front pocket, nylon fabric]
umbrella: [like a parasol, like an open umbrella, like a beach umbrella, like a patio umbrella, like a rain umbrella,
  like a closed umbrella, an open canopy, thin ribs, a central pole, a curved handle]
handbag: [like a purse, like a shoulder bag, like a tote bag, like a leather handbag, like a shopping bag,
  like a black purse, short handles, a shoulder strap, a leather body, a clasp]
tie: [like a necktie, like a bow tie, like a striped necktie, like a black necktie, like a red necktie, like a silk tie,
  a knot at the collar, a long narrow blade, a pointed tip, diagonal stripes]
suitcase: [like a piece of luggage, like a travel bag, like a rolling suitcase, like a briefcase, like a black suitcase,
  like a vintage suitcase, a rectangular case, small wheels, a pull handle, a hard shell]
frisbee: [like a flying disc, like a white frisbee, like a plastic disc, like a red frisbee, like a yellow frisbee,
  like a toy disc, a flat round shape, a curved rim, bright plastic, a printed logo]
skis: [like a pair of skis, like a ski, like a snow ski, like a pair of downhill skis, like a cross-country ski,
  like an alpine ski, two long narrow boards, curved tips, bindings, ski boots on top]
snowboard: [like a snow board, like a colourful snowboard, like a black snowboard, like a freestyle snowboard,
  like a long snowboard, like a white snowboard, one wide board, rounded ends, two bindings, bold graphics]
sports ball: [like a tennis ball, like a baseball, like a soccer ball, like a basketball, like a ball, like a football,
  a round shape, stitched panels, yellow felt, red seams]
kite: [like a flying kite, like a colourful kite, like a stunt kite, like a toy kite, like a power kite,
  like a parasail, bright fabric, a long tail, a thin string, a diamond shape]
baseball bat: [like a wooden bat, like an aluminium bat, like a softball bat, like a black baseball bat,
  like a swung bat, like a toy bat, a long barrel, a thin handle, a knob, smooth wood]
baseball glove: [like a baseball mitt, like a catcher's mitt, like a leather mitt, like a softball glove,
  like a fielding glove, like a brown baseball glove, brown leather, a webbed pocket, laces, thick fingers]
skateboard: [like a longboard, like a skate board, like a wooden skateboard, like a black skateboard,
  like a skateboard deck, like a street skateboard, a short deck, four small wheels, metal trucks, grip tape]
surfboard: [like a surf board, like a white surfboard, like a bodyboard, like a paddleboard, like a long surfboard,
  like a short surfboard, a long smooth shape, a pointed nose, fins, a leash]
tennis racket: [like a tennis racquet, like a racket, like a racquet, like a black tennis racket, like a strung racket,
  like a red tennis racket, an oval head, a grid of strings, a long handle, a wrapped grip]
bottle: [like a water bottle, like a wine bottle, like a beer bottle, like a plastic bottle, like a glass bottle,
  like a soap bottle, a narrow neck, a cap, a label, clear plastic]
wine glass: [like a wineglass, like a goblet, like a champagne flute, like a glass of wine, like a stemmed glass,
  like an empty wine glass, a thin stem, a round bowl, a flat foot, clear glass]
cup: [like a mug, like a coffee cup, like a drinking glass, like a paper cup, like a teacup, like a plastic cup,
  a handle, an open top, a round rim, a ceramic body]
fork: [like a dinner fork, like a metal fork, like a plastic fork, like a silver fork, like a table fork,
  like a dessert fork, four tines, a slim handle, shiny metal, a curved neck]
knife: [like a kitchen knife, like a table knife, like a butter knife, like a steak knife, like a chef's knife,
  like a plastic knife, a sharp blade, a handle, a pointed tip, shiny steel]
spoon: [like a teaspoon, like a tablespoon, like a wooden spoon, like a metal spoon, like a plastic spoon, like a ladle,
  an oval bowl, a long handle, shiny metal, a hollow scoop]
bowl: [like a mixing bowl, like a soup bowl, like a salad bowl, like a white bowl, like a bowl of food,
  like a small dish, a round rim, a deep hollow, curved sides, glazed ceramic]
banana: [like a bunch of bananas, like a ripe banana, like a yellow banana, like a green banana, like a peeled banana,
  like a plantain, a yellow peel, a curved shape, a stem, brown spots]
apple: [like a red apple, like a green apple, like a pile of apples, like a fresh apple, like a sliced apple,
  like a yellow apple, a round shape, red skin, green skin, a short stem]
sandwich: [like a burger, like a submarine sandwich, like a half sandwich, like a toasted sandwich,
  like a club sandwich, like a panini, two slices of bread, a filling, lettuce, sliced meat]
orange: [like an orange fruit, like a tangerine, like a mandarin orange, like an orange slice, like a citrus fruit,
  like a clementine, an orange peel, a round shape, dimpled skin, juicy segments]
broccoli: [like a broccoli floret, like a head of broccoli, like a piece of broccoli, like a cooked broccoli,
  like a green broccoli, like a steamed broccoli, green florets, a thick stalk, a bumpy crown, a tree shape]
carrot: [like a baby carrot, like a carrot slice, like a carrot stick, like a bunch of carrots, like a cooked carrot,
  like a raw carrot, an orange colour, a long tapered root, green leaves, a pointed tip]
hot dog: [like a hotdog, like a sausage in a bun, like a frankfurter, like a chili dog, like a grilled hot dog,
  like a plain hot dog, a long bun, a sausage, mustard, ketchup]
pizza: [like a slice of pizza, like a whole pizza, like a cheese pizza, like a pepperoni pizza, like a flatbread pizza,
  like a small pizza, a round crust, melted cheese, tomato sauce, triangular slices]
donut: [like a doughnut, like a glazed donut, like a chocolate donut, like a frosted doughnut, like a sugar donut,
  like a ring doughnut, a hole in the middle, a ring shape, sugar glaze, sprinkles]
cake: [like a birthday cake, like a slice of cake, like a cupcake, like a chocolate cake, like a wedding cake,
  like a cheesecake, frosting, sponge layers, candles, piped decorations]
chair: [like a dining chair, like an armchair, like an office chair, like a folding chair, like a stool,
  like a wooden chair, a backrest, a seat, four legs, armrests]
couch: [like a sofa, like a loveseat, like a leather sofa, like a sectional sofa, like a sofa bed, like a settee,
  seat cushions, padded armrests, a wide backrest, upholstery]
potted plant: [like a houseplant, like a plant in a pot, like a flowerpot, like an indoor plant, like a potted tree,
  like a planter, green leaves, a pot, soil, stems]
bed: [like a double bed, like a single bed, like a hotel bed, like a bunk bed, like an unmade bed, like a mattress,
  a mattress, pillows, a blanket, a headboard]
dining table: [like a table, like a kitchen table, like a dinner table, like a restaurant table, like a wooden table,
  like a tabletop, a flat top, plates on it, a tablecloth, wooden legs]
toilet: [like a white toilet, like a flush toilet, like a commode, like a bathroom toilet, like a urinal,
  like a toilet bowl, a white bowl, a seat, a lid, a water tank]
tv: [like a television, like a computer monitor, like a flat screen tv, like a television set, like a tv screen,
  like a display monitor, a rectangular screen, a black frame, a glowing picture, a stand]
laptop: [like a laptop computer, like a notebook computer, like an open laptop, like a silver laptop,
  like a black laptop, like a closed laptop, a hinged screen, a keyboard, a trackpad, a thin body]
mouse: [like a computer mouse, like a wireless mouse, like an optical mouse, like a black computer mouse,
  like a white computer mouse, like a wired mouse, two buttons, a scroll wheel, a rounded shell, a cable]
remote: [like a remote control, like a tv remote, like a game controller, like a wii remote,
  like a black remote control, like a white remote control, rows of buttons, a slim body, black plastic, a number pad]
keyboard: [like a computer keyboard, like a laptop keyboard, like a wireless keyboard, like a black computer keyboard,
  like a white computer keyboard, like a pc keyboard, rows of keys, printed letters, a space bar,
  a flat rectangular body]
cell phone: [like a mobile phone, like a smartphone, like a flip phone, like a cellphone, like a phone,
  like a black phone, a small screen, a slim body, a keypad, a camera lens]
microwave: [like a microwave oven, like a white microwave, like a steel microwave, like a black microwave,
  like a countertop microwave, like a built-in microwave, a boxy shape, a dark door window, a keypad, a digital clock]
oven: [like a stove, like a kitchen range, like a gas stove, like a wall oven, like an electric oven, like a cooker,
  a wide door, a glass window, control knobs, burners on top]
toaster: [like a pop-up toaster, like a bread toaster, like a chrome toaster, like a white toaster,
  like an electric toaster, like a toaster oven, slots on top, a lever, a chrome body, a dial]
sink: [like a bathroom sink, like a kitchen sink, like a washbasin, like a steel sink, like a white sink,
  like a sink basin, a basin, a faucet, a drain, white porcelain]
refrigerator: [like a fridge, like a white refrigerator, like a steel refrigerator, like a mini fridge,
  like an open fridge, like a freezer, a tall body, two doors, long handles, magnets]
book: [like a paperback, like a hardcover book, like a book on a shelf, like an open book, like a textbook,
  like a stack of books, a spine, a printed cover, paper pages, a title]
clock: [like a wall clock, like a clock face, like an alarm clock, like a tower clock, like a digital clock,
  like a round clock, a round face, two hands, numerals, a white dial]
vase: [like a flower vase, like a glass vase, like a ceramic vase, like an urn, like a decorative vase,
  like a small vase, a narrow neck, a rounded body, flowers in it, glazed ceramic]
scissors: [like a pair of scissors, like a pair of shears, like a craft scissors, like a kitchen scissors,
  like a metal scissors, like a small scissors, two blades, finger loops, a pivot, pointed tips]
teddy bear: [like a stuffed bear, like a stuffed animal, like a plush toy, like a toy bear, like a brown teddy bear,
  like a teddy, plush fur, round ears, button eyes, a stitched nose]
hair drier: [like a hair dryer, like a blow dryer, like a hairdryer, like a handheld dryer, like a wall hair dryer,
  like a black hair dryer, a nozzle, a handle, a power cord, a round barrel]
toothbrush: [like a tooth brush, like an electric toothbrush, like a plastic toothbrush, like a blue toothbrush,
  like a child's toothbrush, like a white toothbrush, bristles, a slim handle, a small head, coloured plastic]
