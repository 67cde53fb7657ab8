{% set raised = '<w:vertAlign w:val="superscript"/>' %}
{% set thin = '<w:tcBorders><w:bottom w:val="single" w:sz="4" w:color="000000"/></w:tcBorders>' | safe %}
{% set heading_row = '<w:trPr><w:cantSplit/><w:tblHeader/></w:trPr>' | safe %}
<w:body xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">
<w:p><w:pPr><w:pStyle w:val="Heading1"/><w:outlineLvl w:val="0"/></w:pPr>{{ run(chapter.title | plain, "<w:b/>") }}</w:p>
{% for table in chapter.tables %}
{% set id = loop.index %}
{# A table that a page can hold is kept on one. #}
{% set keep = ("<w:keepNext/>" if table.rows | length <= 30 else "") | safe %}
<w:p><w:pPr><w:pStyle w:val="Caption"/></w:pPr>
<w:bookmarkStart w:id="{{ id }}" w:name="{{ chapter.label(table) | bookmark }}"/>{{ run("Table " + table.number | plain, "<w:b/>") }}<w:bookmarkEnd w:id="{{ id }}"/>
{{ run(". ", "<w:b/>") }}{{ words(chapter, table.caption) }}</w:p>
{% for panel in panels(table) %}
{% set columns, widths, alignments = panel.table.columns, grid(panel), align(panel) %}
{% if not loop.first %}
<w:p><w:pPr><w:pStyle w:val="TableNote"/></w:pPr></w:p>
{% endif %}
<w:tbl><w:tblPr><w:tblW w:w="5000" w:type="pct"/>
<w:tblBorders><w:top w:val="single" w:sz="10" w:color="000000"/><w:bottom w:val="single" w:sz="10" w:color="000000"/></w:tblBorders>
<w:tblCellMar><w:left w:w="40" w:type="dxa"/><w:right w:w="40" w:type="dxa"/></w:tblCellMar></w:tblPr>
<w:tblGrid>{% for width in widths %}<w:gridCol w:w="{{ width }}"/>{% endfor %}</w:tblGrid>
{% if panel.table.column_groups %}
<w:tr>{{ heading_row }}
{% for group, span in panel.table.column_groups %}
<w:tc><w:tcPr><w:gridSpan w:val="{{ span }}"/>{{ thin if group else "" }}<w:vAlign w:val="bottom"/></w:tcPr>
<w:p><w:pPr><w:pStyle w:val="TableText"/><w:keepNext/><w:jc w:val="center"/></w:pPr>{{ words(chapter, group) }}</w:p></w:tc>
{% endfor %}
</w:tr>
{% endif %}
<w:tr>{{ heading_row }}
{% for column in columns %}
<w:tc><w:tcPr><w:tcW w:w="{{ widths[loop.index0] }}" w:type="dxa"/>{{ thin }}<w:vAlign w:val="bottom"/></w:tcPr>
<w:p><w:pPr><w:pStyle w:val="TableText"/><w:keepNext/>{{ alignments[loop.index0] }}</w:pPr>{{ words(chapter, column.title) }}</w:p></w:tc>
{% endfor %}
</w:tr>
{% for section in panel.table.sections %}
{% if section.heading %}
<w:tr><w:tc><w:tcPr><w:gridSpan w:val="{{ columns | length }}"/></w:tcPr>
<w:p><w:pPr><w:pStyle w:val="TableText"/><w:keepNext/><w:spacing w:before="80"/></w:pPr>{{ words(chapter, section.heading, "<w:i/>") }}</w:p></w:tc></w:tr>
{% endif %}
{% for row in section.rows %}
<w:tr><w:trPr><w:cantSplit/></w:trPr>
{% for cell in row %}
<w:tc><w:p><w:pPr><w:pStyle w:val="TableText"/>{{ keep }}{{ alignments[loop.index0] }}</w:pPr>
{{- words(chapter, cell.text, "<w:b/>" if cell.bold else "") }}{{ run(table.mark(cell), raised) if cell.footnotes else "" }}</w:p></w:tc>
{% endfor %}
</w:tr>
{% endfor %}
{% endfor %}
</w:tbl>
{% endfor %}
{% for note in table.notes_below %}
<w:p><w:pPr><w:pStyle w:val="TableNote"/></w:pPr>
{%- for mark, text in note %}{{ "" if loop.first else run(" ") }}{{ run(mark + " ", raised) if mark else "" }}{{ words(chapter, text) }}{% endfor %}</w:p>
{% endfor %}
{% endfor %}
</w:body>
