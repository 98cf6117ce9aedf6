"""Parsing an XML annotation file, without expanding entities or fetching anything."""

from lxml import etree

from yoloformer.support.errors import UserError

PARSER = etree.XMLParser(resolve_entities=False, no_network=True, load_dtd=False, remove_comments=True)


def parse_xml(data: bytes, where: str) -> etree._Element:
    try:
        root = etree.fromstring(data, PARSER)
    except etree.XMLSyntaxError as error:
        raise UserError(f"{where} is not well-formed XML: {error.msg}. Mend or remove it.") from None
    declarations = root.getroottree().docinfo.internalDTD
    if declarations is not None and declarations.entities():
        raise UserError(f"{where} declares XML entities, which are not expanded. Write their text in place.")
    if root.tag.startswith("{"):
        for element in root.iter(etree.Element):
            element.tag = etree.QName(element).localname
    return root
